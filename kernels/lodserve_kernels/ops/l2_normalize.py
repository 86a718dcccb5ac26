from lodserve_kernels.axes import split_at_axis
from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The vectors.", rank=(1, 8))],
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
    return Plan({"Out": out}, "l2_normalize", (x, *split_at_axis(x.shape, axis), epsilon))
