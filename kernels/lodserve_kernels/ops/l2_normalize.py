import numpy as np

from lodserve_kernels.axes import split_at_axis
from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rounding import in_python
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor

_LEAST_SAFE_EPSILON = 1e-30


@operator(
    inputs=[Slot("X", "The vectors.", rank=(1, 8), unrounded=True)],
    outputs=[Slot("Out", "The unit vectors, in the shape of `X`.", rank=(1, 8))],
    attrs=[
        Attr("axis", int, "The axis of the vectors; a negative one counts from the end.", -1),
        Attr("epsilon", float, "The least that a vector is divided by.", 1e-12, minimum=0),
    ],
    lod="`Out` keeps the LoD of `X`.",
    example=Example({"X": [[3.0, 4.0]]}),
)
def l2_normalize(X: Tensor, axis: int, epsilon: float) -> Plan:
    """Scales the vectors along one axis to length 1.

    `Out = X / max(sqrt(sum(X * X)), epsilon)`. No finite value is too large or too small, and a
    zero vector stays zero. NaN spreads to its whole vector. An infinity becomes NaN, and the finite
    values beside it 0.
    """
    x = X.data
    out = Output(x.shape, lod=X.lod)
    shape = split_at_axis(x.shape, axis)
    # Only an epsilon this small lets values that float32 flushes to zero show in the result.
    if epsilon < _LEAST_SAFE_EPSILON:
        plan = Plan({"Out": out}, "l2_normalize", (x, *shape, epsilon))
        return in_python(plan, x, _normalize_wide)
    return Plan({"Out": out}, "l2_normalize", (x.astype(np.float32, copy=False), *shape, epsilon))


def _normalize_wide(out: Array, x: Array, outer: int, size: int, inner: int, least: float) -> None:
    vectors = x.reshape(outer, size, inner)
    lengths = np.maximum(np.hypot.reduce(vectors, 1, np.float64, keepdims=True, initial=0), least)
    # Beside an infinity, hypot passes over NaN.
    lengths[np.isnan(vectors).any(1, keepdims=True)] = np.nan
    out[...] = (vectors / np.where(lengths == 0, 1, lengths)).reshape(out.shape)
