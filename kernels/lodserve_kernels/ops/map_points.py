from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._transforms import CLIP, LOD, TRANSFORM, images_of
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "`[K, P, 2]` or `[K, P, 3]`: points as (x, y) or (x, y, score).", rank=(3, 3)),
        TRANSFORM,
    ],
    outputs=[Slot("Out", "`X`, with its points in source pixels.", rank=(3, 3))],
    attrs=[CLIP, Attr("add_score", bool, "Gives points that have no score a score of 1.", False)],
    lod=LOD,
    example=Example(
        {
            "X": [[[10.0, 30.0, 0.9], [60.0, 90.0, 0.8]]],
            "Transform": [[0.5, 0.5, 0.0, 20.0, 200.0, 120.0]],
        }
    ),
)
def map_points(X: Tensor, Transform: Tensor, clip: bool, add_score: bool) -> Plan:
    """Maps keypoints or corners from the model's input back to the images that they came from.

    Each coordinate becomes `(value - offset) / scale`, and a score is copied. NaN stays NaN.
    Clipping changes the shape of a rotated box, so turn it off for corners.
    """
    x, transform = X.data, Transform.data
    rows, points, width = x.shape
    if width not in (2, 3):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but must be [K, P, 2] or [K, P, 3]"
        )
    out = Output((rows, points, 3 if add_score else width), lod=X.lod)
    args = (x, transform, *images_of(X, transform), *x.shape, out.shape[2], clip)
    return Plan({"Out": out}, "map_points", args)
