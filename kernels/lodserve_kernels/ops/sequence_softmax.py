from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rounding import keeping_differences
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

_SOME_LOD = (1, ANY_DEPTH[1])


@operator(
    inputs=[
        Slot(
            "X",
            "One score per row: `[T]` or `[T, 1]`.",
            rank=(1, 2),
            lod_levels=_SOME_LOD,
            unrounded=True,
        )
    ],
    outputs=[
        Slot("Out", "The probabilities, in the shape of `X`.", rank=(1, 2), lod_levels=_SOME_LOD)
    ],
    lod="`X` needs a LoD, whose last level gives the sequences. `Out` keeps every level.",
    example=Example({"X": Tensor([1.0, 2.0, 3.0, 1.0, 1.0], lod=[[0, 3, 5]])}),
)
def sequence_softmax(X: Tensor) -> Plan:
    """Turns scores into probabilities within each sequence.

    Each sequence gets a `softmax` of its own, with the same rules for infinities and NaN.
    Sequences may be empty.
    """
    x, offsets = X.data, X.lod[-1]
    if x.shape[1:] not in ((), (1,)):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but must have one score per row: [T] or [T, 1]"
        )
    out = Output(x.shape, lod=X.lod)
    plan = Plan({"Out": out}, "sequence_softmax", (x, offsets, len(offsets) - 1))
    return keeping_differences(plan, x, offsets)
