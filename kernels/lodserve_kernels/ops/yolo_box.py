from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown


@operator(
    inputs=[
        Slot("X", "`[N, A * (5 + class_num), H, W]`: one head's logits.", rank=(4, 4)),
        Slot("ImgSize", "`[N, 2]`: each image's (height, width).", ("int32",), rank=(2, 2)),
    ],
    outputs=[
        Slot("Boxes", "`[N, A * H * W, 4]`: (x1, y1, x2, y2) in the image's pixels.", rank=(3, 3)),
        Slot("Scores", "`[N, A * H * W, class_num]`; transpose it for NMS.", rank=(3, 3)),
    ],
    attrs=[
        Attr("anchors", int, "`A` pairs of (width, height), in input pixels.", is_list=True),
        Attr("class_num", int, "The number of classes.", 1, minimum=1),
        Attr("conf_thresh", float, "A less confident box, and its scores, become zeros.", 0.01),
        Attr("downsample_ratio", int, "A cell's size in input pixels.", 32, minimum=1),
        Attr("clip_bbox", bool, "Raises x1 and y1 to 0; lowers x2 and y2 to the last pixel.", True),
        Attr("scale_x_y", float, "How far a centre can range, in cells.", 1.0),
        Attr(
            "iou_aware", bool, "`X` starts with `A` more channels: each anchor's IoU logit.", False
        ),
        Attr(
            "iou_aware_factor",
            float,
            "The IoU's weight in the confidence.",
            0.5,
            minimum=0,
            maximum=1,
        ),
    ],
    lod=_heads.LOD,
    example=Example(
        {"X": [[[[0.0]], [[0.0]], [[0.0]], [[0.0]], [[2.0]], [[1.0]]]], "ImgSize": [[64, 64]]},
        {"anchors": [10, 13]},
    ),
)
def yolo_box(
    *,
    X: Tensor,
    ImgSize: Tensor,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool,
    scale_x_y: float,
    iou_aware: bool,
    iou_aware_factor: float,
) -> Plan:
    """Decodes one head of an anchor-based detector, such as YOLOv3 or PP-YOLO.

    An anchor's channels are (tx, ty, tw, th, objectness, classes), and boxes go by anchor, row and
    column. With `s = scale_x_y`, and `step = image width / W`, the centre is
    `(column + s * sigmoid(tx) - (s - 1) / 2) * step` and the width
    `exp(tw) * anchor width * step / downsample_ratio`. The y axis works alike.

    The confidence is `sigmoid(objectness)`, or with `iou_aware` and its factor `f`,
    `sigmoid(objectness)^(1 - f) * sigmoid(iou)^f`. A score is that times `sigmoid(class)`.
    """
    x, sizes = X.data, ImgSize.data
    images, channels, height, width = x.shape
    count, odd = divmod(len(anchors), 2)
    if odd or not count:
        raise InvalidArgumentError(
            f"anchors = {shown(anchors)}, but must hold one or more (width, height) pairs"
        )
    if channels != count * (5 + class_num + iou_aware):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but dimension 1 must be "
            f"{count * (5 + class_num + iou_aware)}: {count} anchors times "
            f"({5 + iou_aware} + class_num), with class_num = {class_num}"
        )
    if sizes.shape != (images, 2):
        raise InvalidArgumentError(
            f"ImgSize has shape {list(sizes.shape)}, but must be [{images}, 2] "
            f"for X of shape {list(x.shape)}"
        )
    if images and sizes.min() < 1:
        raise InvalidArgumentError(f"ImgSize holds {sizes.min()}, but a size must be at least 1")
    boxes = count * height * width
    outputs = {"Boxes": Output((images, boxes, 4)), "Scores": Output((images, boxes, class_num))}
    options = (conf_thresh, downsample_ratio, clip_bbox, scale_x_y, iou_aware, iou_aware_factor)
    return Plan(outputs, "yolo_box", (x, sizes, x.shape, anchors, class_num, *options))
