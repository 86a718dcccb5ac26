from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The model's output, laid out as `style` says.", rank=(3, 4))],
    outputs=_heads.OUTPUTS,
    attrs=[
        Attr("style", str, "The layout of `X`, and its formulas.", choices=("yolox", "fastestdet")),
        _heads.INPUT_SIZE,
        Attr(
            "strides",
            int,
            "Each grid's cell size in pixels; YOLOX only.",
            [8, 16, 32],
            is_list=True,
            minimum=1,
        ),
    ],
    lod=_heads.LOD,
    example=Example(
        {"X": [[[0.5, 0.5, 0.0, 0.0, 0.5, 0.25, 1.0]]]},
        {"style": "yolox", "input_size": [32, 32], "strides": [32]},
    ),
)
def decode_grid_boxes(X: Tensor, style: str, input_size: list[int], strides: list[int]) -> Plan:
    """Turns offsets from grid cells, as YOLOX and FastestDet give, into boxes and scores for NMS.

    Cells go row by row. The y axis works as the x axis does, and boxes are not clipped.

    - `"yolox"`: `X` is `[N, M, 5 + C]`, as (tx, ty, tw, th, objectness, classes), with one grid
      after another. A grid's size is `input_size / stride`, rounded up. The centre is
      `(column + tx) * stride`, the width `exp(tw) * stride` and a score `objectness * class`. For
      an export that already gives pixels, use `decode_center_boxes` with `"yolov5"`.
    - `"fastestdet"`: `X` is `[N, 5 + C, H, W]`, as (objectness, tx, ty, tw, th, classes). As shares
      of the input's width, the centre is `(column + tanh(tx)) / W` and the width `sigmoid(tw)`. A
      score is `objectness^0.6 * class^0.4`, which is NaN if either is negative.
    """
    shape = X.data.shape
    if style == "fastestdet":
        classes = _heads.count_classes(shape, style, 4, 1, 5)
        outputs = _heads.outputs(shape[0], classes, shape[2] * shape[3])
        return Plan(
            outputs, "decode_fastestdet", (X.data, shape, *_heads.height_and_width(input_size))
        )
    classes = _heads.count_classes(shape, style, 3, 2, 5)
    cells, grids = _heads.lay_out_grids(input_size, strides)
    if shape[1] != sum(cells):
        raise InvalidArgumentError(
            f"X has shape {list(shape)}, but dimension 1 must be {sum(cells)}: "
            f"the cells of input_size = {input_size} at strides = {strides}"
        )
    return Plan(_heads.outputs(shape[0], classes, shape[1]), "decode_yolox", (X.data, shape, grids))
