from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._transforms import CLIP, LOD, TRANSFORM, images_of
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "`[K, 4]` or `[K, 6]`: rows that end in (x1, y1, x2, y2).", rank=(2, 2)),
        TRANSFORM,
    ],
    outputs=[Slot("Out", "`X`, with its boxes in source pixels.", rank=(2, 2))],
    attrs=[CLIP],
    lod=LOD,
    example=Example(
        {"X": [[10.0, 30.0, 60.0, 90.0]], "Transform": [[0.5, 0.5, 0.0, 20.0, 200.0, 120.0]]}
    ),
    origins=copied(),
)
def map_boxes(X: Tensor, Transform: Tensor, clip: bool) -> Plan:
    """Maps boxes from the model's input back to the images that they came from.

    Each coordinate becomes `(value - offset) / scale`. No row is dropped: clipping leaves a box
    that lies outside its image with no area. NaN stays NaN.
    """
    x, transform = X.data, Transform.data
    if x.shape[1] not in (4, 6):
        raise InvalidArgumentError(f"X has shape {list(x.shape)}, but must be [K, 4] or [K, 6]")
    return Plan(
        {"Out": Output(x.shape, lod=X.lod)},
        "map_boxes",
        (x, transform, *images_of(X, transform), *x.shape, clip),
    )
