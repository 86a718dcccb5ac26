from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Example, Slot
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The logits.")],
    outputs=[Slot("Out", "The probabilities, in the shape of `X`.")],
    lod="`Out` keeps the LoD of `X`.",
    example=Example({"X": [-1.0, 0.0, 2.0]}),
)
def sigmoid(X: Tensor) -> Plan:
    """Turns each logit into a probability of its own.

    `Out = 1 / (1 + exp(-X))`. Values below -87.7 give 0, `+inf` gives 1, and NaN stays NaN.
    """
    return Plan({"Out": Output(X.data.shape, lod=X.lod)}, "sigmoid", (X.data, X.data.size))
