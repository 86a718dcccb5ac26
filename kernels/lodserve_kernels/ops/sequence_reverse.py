from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, moving, row_bytes
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "`[T, ...]`: the sequences.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8))],
    outputs=[
        Slot("Y", "In the shape and dtype of `X`.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8))
    ],
    lod="The last level of `X` gives the sequences. `Y` keeps every level.",
    example=Example({"X": Tensor([1, 2, 3, 4, 5], lod=[[0, 3, 5]])}),
    origins=copied(output="Y"),
)
def sequence_reverse(X: Tensor) -> Plan:
    """Reverses the order of the rows within each sequence."""
    x, offsets = X.data, X.lod[-1]
    out = Output(x.shape, dtype_name(x), X.lod)
    return moving(
        Plan({"Y": out}, "sequence_reverse", (x, offsets, len(offsets) - 1, row_bytes(x)))
    )
