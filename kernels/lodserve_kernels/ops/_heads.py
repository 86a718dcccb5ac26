"""What the decoders of dense heads share: their outputs, and the grids that strides lay out."""

from lodserve_kernels.plan import Output
from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.errors import InvalidArgumentError

_MAX_STRIDES = 16

OUTPUTS = (
    Slot("BBoxes", "`[N, M, 4]`: (x1, y1, x2, y2) in the model's input pixels.", rank=(3, 3)),
    Slot("Scores", "`[N, C, M]`: each class's score for each box, as NMS takes it.", rank=(3, 3)),
)
INPUT_SIZE = Attr(
    "input_size",
    int,
    "The model's input, as [height, width].",
    is_list=True,
    minimum=1,
    maximum=1 << 20,
)
EXTRA = Attr(
    "extra",
    int,
    "The channels after the classes, such as keypoints. `gather_rows` takes them.",
    0,
    minimum=0,
)
LOD = "The outputs have no LoD."


def outputs(images: int, classes: int, boxes: int) -> dict[str, Output]:
    return {"BBoxes": Output((images, boxes, 4)), "Scores": Output((images, classes, boxes))}


def count_classes(shape: tuple[int, ...], style: str, rank: int, axis: int, others: int) -> int:
    """The classes of X, whose `axis` holds `others` channels before them."""
    if len(shape) != rank or shape[axis] <= others:
        layout = ["N", "M"] if rank == 3 else ["N", "H", "W"]
        layout.insert(axis, f"{others} + C")
        raise InvalidArgumentError(
            f"X has shape {list(shape)}, but style {style!r} needs [{', '.join(layout)}] "
            "with at least one class"
        )
    return shape[axis] - others


def height_and_width(input_size: list[int]) -> tuple[int, int]:
    if len(input_size) != 2:
        raise InvalidArgumentError(
            f"input_size has length {len(input_size)}, but must be [height, width]"
        )
    return input_size[0], input_size[1]


def lay_out_grids(input_size: list[int], strides: list[int]) -> tuple[list[int], list[int]]:
    """Each stride's cell count, and the kernels' flat list of (stride, height, width)."""
    height, width = height_and_width(input_size)
    if not 1 <= len(strides) <= _MAX_STRIDES:
        raise InvalidArgumentError(
            f"strides has length {len(strides)}, but must have 1 to {_MAX_STRIDES} entries"
        )
    cells, grids = [], []
    for stride in strides:
        rows, columns = -(-height // stride), -(-width // stride)
        cells.append(rows * columns)
        grids += [stride, rows, columns]
    return cells, grids
