import math

import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rounding import check_integers, in_python, keeping_best
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor

# In the order of the kernel's PoolType, and then the one with a kernel of its own.
_TYPES = ("AVERAGE", "SUM", "SQRT", "FIRST", "LAST", "MAX")
_INT32_MAX = 2**31 - 1
_FLOAT32_MAX = 3.4028235677e38  # Anything larger rounds to infinity.


@operator(
    inputs=[
        Slot(
            "X",
            "`[T, ...]`: the sequences.",
            rank=(1, 8),
            lod_levels=(1, 8),
            unrounded=True,
            usual_levels=2,
        )
    ],
    outputs=[
        Slot("Out", "`[B, ...]`: a row for each sequence.", rank=(1, 8), lod_levels=(0, 7)),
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
    lod="The last level of `X` gives the sequences. `Out` keeps the outer levels.",
    example=Example({"X": Tensor([[1.0, 2.0], [3.0, 6.0], [5.0, 5.0]], lod=[[0, 2, 3]])}),
)
def sequence_pool(X: Tensor, pooltype: str, pad_value: float) -> Plan:
    """Reduces each sequence to one row, as from token embeddings to a sentence's.

    `SQRT` is the sum divided by the square root of the length. NaN spreads through the sums, but
    `MAX` passes over it: only a column of nothing else gives NaN, at the sequence's first row.
    """
    x, offsets = X.data, X.lod[-1]
    if pooltype not in ("AVERAGE", "SQRT"):
        check_integers("X", x)
    if abs(pad_value) > _FLOAT32_MAX and math.isfinite(pad_value):
        raise InvalidArgumentError(f"pad_value = {pad_value}, which is out of range for float32")
    shape = (len(offsets) - 1, *x.shape[1:])
    outputs = {"Out": Output(shape, lod=X.lod[:-1])}
    args = (x, offsets, shape[0], math.prod(shape[1:]), pad_value)
    if pooltype != "MAX":
        plan = Plan(outputs, "sequence_pool", (*args, _TYPES.index(pooltype)))
        return in_python(plan, x, _pool_wide)
    if len(x) > _INT32_MAX:
        raise TooLargeError(f"X has {len(x)} rows, but MaxIndex can count at most {_INT32_MAX}")
    plan = Plan(outputs | {"MaxIndex": Output(shape, "int32")}, "sequence_max", args)
    return keeping_best(plan, x, offsets)


def _pool_wide(
    out: Array, x: Array, offsets: Array, count: int, width: int, pad_value: float, kind: int
) -> None:
    """Adds before it rounds, since large values of both signs may cancel."""
    x, out, pooltype = x.reshape(-1, width), out.reshape(count, width), _TYPES[kind]
    filled = offsets[1:] > offsets[:-1]
    starts, lengths = offsets[:-1][filled], np.diff(offsets)[filled]
    out[~filled] = pad_value
    if pooltype in ("FIRST", "LAST"):
        out[filled] = x[starts if pooltype == "FIRST" else starts + lengths - 1]
    else:
        # A long double holds every 64-bit integer.
        sums = np.add.reduceat(x, starts, dtype=None if x.dtype.kind == "f" else np.longdouble)
        out[filled] = sums / lengths[:, None] ** {"SUM": 0, "SQRT": 0.5, "AVERAGE": 1}[pooltype]
