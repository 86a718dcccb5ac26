from lodserve_kernels.axes import split_at_axis
from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rounding import keeping_differences
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The scores.", rank=(1, 6), unrounded=True)],
    outputs=[Slot("Out", "The probabilities, in the shape of `X`.", rank=(1, 6))],
    attrs=[Attr("axis", int, "The axis that sums to 1; a negative one counts from the end.", -1)],
    lod="`Out` keeps the LoD of `X`.",
    example=Example({"X": [[1.0, 2.0, 3.0]]}),
)
def softmax(X: Tensor, axis: int) -> Plan:
    """Turns scores into probabilities along one axis.

    `Out = exp(X - m) / sum(exp(X - m))`, where `m` is the largest value along the axis. `-inf`
    gives 0. A slice that is all `-inf`, or holds `+inf` or NaN, becomes all NaN.
    """
    x = X.data
    plan = Plan({"Out": Output(x.shape, lod=X.lod)}, "softmax", (x, *split_at_axis(x.shape, axis)))
    return keeping_differences(plan, x, axis)
