import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, moving, row_bytes
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot(
            "X",
            "Two or more `[T, ...]`, each with its own `T`.",
            ANY_DTYPE,
            rank=(1, 8),
            lod_levels=(1, 8),
            is_list=True,
        )
    ],
    outputs=[Slot("Out", "The rows of all of them.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8))],
    lod="The inputs' last levels give the sequences, and that of `Out` is their sum. The outer "
    "levels must be equal, and are kept.",
    example=Example({"X": [Tensor([1, 2, 3], lod=[[0, 2, 3]]), Tensor([8, 9], lod=[[0, 1, 2]])]}),
    origins=copied(),
)
def sequence_concat(X: list[Tensor]) -> Plan:
    """Joins the matching sequences of several tensors.

    Sequence `i` of `Out` is sequence `i` of each input, in the list's order. The inputs must agree
    in their number of sequences, the shape of a row and, unless they are empty, their dtype.
    """
    if len(X) < 2:
        raise InvalidArgumentError(f"X is a list of {len(X)}, but must hold at least 2 tensors")
    xs, levels = [tensor.data for tensor in X], [tensor.lod[-1] for tensor in X]
    first = next((index for index, x in enumerate(xs) if x.size), 0)
    dtype, row, count = dtype_name(xs[first]), xs[first].shape[1:], len(levels[first]) - 1
    outer = X[first].lod[:-1]
    for index, (x, level) in enumerate(zip(xs, levels, strict=True)):
        if len(X[index].lod) != len(outer) + 1:
            problem = f"{len(X[index].lod)} LoD levels, but must have the {len(outer) + 1}"
        elif len(level) - 1 != count:
            problem = f"{len(level) - 1} sequences, but must have the {count}"
        elif not all(map(np.array_equal, X[index].lod, outer)):
            problem = "other outer LoD levels, but must have those"
        elif x.shape[1:] != row:
            problem = f"rows of shape {list(x.shape[1:])}, but must have the {list(row)}"
        elif x.size and dtype_name(x) != dtype:
            problem = f"dtype {dtype_name(x)}, but must have the {dtype}"
        else:
            continue
        raise InvalidArgumentError(f"X[{index}] has {problem} of X[{first}]")

    # If this overflows, the row count below is refused as too large.
    offsets = sum(levels[1:], levels[0])
    offsets.setflags(write=False)
    out = Output((sum(map(len, xs)), *row), dtype, (*outer, offsets))
    args = (xs, levels, offsets, count, row_bytes(xs[first]))
    return moving(Plan({"Out": out}, "sequence_concat", args))
