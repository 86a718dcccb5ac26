from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._pixels import MAX_SIDE
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, trusted_tensor

_BYTES_PER_RUN, _BYTES_PER_BOX = 20, 120
_MAX_PIXELS = 2**31 - 1


@operator(
    inputs=[
        Slot("X", "`[N, 1, H, W]`: each pixel's probability of being text.", rank=(4, 4)),
        Slot(
            "Transform",
            "`[N, 6]`, as `prepare_image` gives. Without it, each map is its own source.",
            rank=(2, 2),
            optional=True,
        ),
    ],
    outputs=[
        Slot(
            "Corners",
            "`[K, 4, 2]`: x and y in source pixels, clockwise from the top left.",
            rank=(3, 3),
            lod_levels=(1, 1),
        ),
        Slot("Scores", "`[K]`: each box's mean probability.", rank=(1, 1), lod_levels=(1, 1)),
    ],
    attrs=[
        Attr("threshold", float, "A pixel above this is text.", 0.3),
        Attr("dilate", bool, "Grows the text by a pixel to the right and downwards.", True),
        Attr("min_score", float, "A box that scores below this is dropped.", 0.5),
        Attr(
            "min_side",
            int,
            "A box is dropped if a side is below this in the map, or below one more in the source.",
            3,
            minimum=1,
            maximum=MAX_SIDE,
        ),
        Attr("expansion", float, "PaddleOCR's `unclip_ratio`.", 1.6, minimum=0, maximum=100),
        Attr(
            "tall_ratio",
            float,
            "A box that is this many times as tall as wide starts at its top right, so that it "
            "is read downwards. With 0, none does.",
            1.5,
            minimum=0,
        ),
        Attr("keep_top_k", int, "The most boxes for each image; -1 for no limit.", 1000),
    ],
    lod="Both outputs get one level, with a sequence for each image, best first.",
    example=Example({"X": [[[[0.0, 0.9, 0.9, 0.0]] * 3]]}, {"min_side": 1}),
)
def text_boxes(
    *,
    X: Tensor,
    Transform: Tensor | None,
    threshold: float,
    dilate: bool,
    min_score: float,
    min_side: int,
    expansion: float,
    tall_ratio: float,
    keep_top_k: int,
) -> Plan:
    """Finds lines of text in the map of a DB detector, such as PaddleOCR's.

    Pixels of text that touch, if only at a corner, get the smallest rectangle around them, at any
    angle. Its score is the mean of the pixels inside; a NaN among them drops it. Each side then
    moves out by `expansion * area / perimeter`, to within a pixel, and each corner goes to the
    nearest pixel of the source.
    """
    images, channels, height, width = X.data.shape
    if channels != 1 or max(height, width) > MAX_SIDE or height * width > _MAX_PIXELS:
        raise InvalidArgumentError(
            f"X has shape {list(X.data.shape)}, but must be [N, 1, H, W], with at most "
            f"{MAX_SIDE} pixels a side and {_MAX_PIXELS} in all"
        )
    transform = None if Transform is None else Transform.data
    if transform is not None and transform.shape != (images, 6):
        raise InvalidArgumentError(
            f"Transform has shape {list(transform.shape)}, but must be [{images}, 6]: "
            "a row for each map of X"
        )
    runs = height * -(-width // 2) if images else 0
    # A box has more than `min_side` pixels, and no 2 by 2 block has pixels of two boxes.
    boxes = min(-(-height // 2) * -(-width // 2), height * width // (min_side + 1), runs)
    boxes = boxes if keep_top_k < 0 else min(boxes, keep_top_k)
    outputs = {
        "Corners": Output((images * boxes, 4, 2)),
        "Scores": Output((images * boxes,)),
        "LoD": Output((images + 1,), "int64"),
    }
    rules = (threshold, dilate, min_score, float(min_side), expansion, tall_ratio)
    return Plan(
        outputs,
        "text_boxes",
        (X.data, transform, images, height, width, runs, boxes, *rules, WORK_LIMIT),
        _cut,
        scratch=_BYTES_PER_RUN * runs + _BYTES_PER_BOX * boxes,
        finish_is_reusable=True,
    )


def _cut(corners: Array, scores: Array, offsets: Array) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    kept = offsets.item(-1)
    # A view would keep the whole buffer alive.
    return {
        "Corners": trusted_tensor(corners[:kept].copy(), (offsets,)),
        "Scores": trusted_tensor(scores[:kept].copy(), (offsets,)),
    }
