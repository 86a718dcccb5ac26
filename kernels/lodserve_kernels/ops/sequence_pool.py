import math

from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import TooLargeError
from lodserve_proto.tensor import Tensor

# In the order of the kernel's PoolType, and then the one with a kernel of its own.
_TYPES = ("AVERAGE", "SUM", "SQRT", "FIRST", "LAST", "MAX")
_INT32_MAX = 2**31 - 1


@operator(
    inputs=[Slot("X", "`[T, ...]`: the sequences.", rank=(1, 8), lod_levels=(1, 2))],
    outputs=[
        Slot("Out", "`[B, ...]`: a row for each sequence.", rank=(1, 8), lod_levels=(0, 1)),
        Slot(
            "MaxIndex",
            "Only for `MAX`: the row of `X` where each maximum first occurs; -1 if there is none.",
            ("int32",),
            rank=(1, 8),
            optional=True,
        ),
    ],
    attrs=[
        Attr("pooltype", str, "How to reduce a sequence.", "AVERAGE", choices=_TYPES),
        Attr("pad_value", float, "The result for an empty sequence.", 0.0),
    ],
    lod="The last level of `X` gives the sequences. If there are two, `Out` keeps the outer one.",
    example=Example({"X": Tensor([[1.0, 2.0], [3.0, 6.0], [5.0, 5.0]], lod=[[0, 2, 3]])}),
)
def sequence_pool(X: Tensor, pooltype: str, pad_value: float) -> Plan:
    """Reduces each sequence to one row, as from token embeddings to a sentence's.

    `SQRT` is the sum divided by the square root of the length. NaN spreads through the sums, but
    `MAX` passes over it: only a column of nothing else gives NaN, at the sequence's first row.
    """
    x, offsets = X.data, X.lod[-1]
    shape = (len(offsets) - 1, *x.shape[1:])
    outputs = {"Out": Output(shape, lod=X.lod[:-1])}
    args = (x, offsets, shape[0], math.prod(shape[1:]), pad_value)
    if pooltype != "MAX":
        return Plan(outputs, "sequence_pool", (*args, _TYPES.index(pooltype)))
    if len(x) > _INT32_MAX:
        raise TooLargeError(f"X has {len(x)} rows, but MaxIndex can count at most {_INT32_MAX}")
    return Plan(outputs | {"MaxIndex": Output(shape, "int32")}, "sequence_max", args)
