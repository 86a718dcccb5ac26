from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("Scores", "`[N, m, C]` each: class probabilities.", rank=(3, 3), is_list=True),
        Slot("Objectness", "`[N, m, 1]` each: probabilities.", rank=(3, 3), is_list=True),
        Slot("Boxes", "`[N, m, 4]` each: (tx, ty, tw, th).", rank=(3, 3), is_list=True),
        Slot("Points", "`[N, m, 2 * P]` each: (tx, ty) of each point.", rank=(3, 3), is_list=True),
    ],
    outputs=[
        *_heads.OUTPUTS,
        Slot("Keypoints", "`[N, M, P, 3]`: (x, y, 1) in the model's input pixels.", rank=(4, 4)),
    ],
    attrs=[
        Attr(
            "strides", int, "Each grid's cell size in pixels.", [8, 16, 32], is_list=True, minimum=1
        ),
        _heads.INPUT_SIZE,
    ],
    lod=_heads.LOD,
    example=Example(
        {
            "Scores": [[[0.5]]],
            "Objectness": [[[0.5]]],
            "Boxes": [[[0.5, 0.5, 0.0, 0.0]]],
            "Points": [[[0.25, 0.5, 0.75, 0.5]]],
        },
        {"strides": [8], "input_size": [8, 8]},
    ),
)
def decode_landmark_boxes(
    *,
    Scores: list[Tensor],
    Objectness: list[Tensor],
    Boxes: list[Tensor],
    Points: list[Tensor],
    strides: list[int],
    input_size: list[int],
) -> Plan:
    """Turns a head with landmarks, as YuNet has, into boxes and scores for NMS, and their points.

    Each input holds one tensor for each stride. A grid's size is `input_size / stride`, rounded up,
    and its `m` cells go row by row. The y axis works as the x axis does, and nothing is clipped.

    A centre or a point is `(column + tx) * stride`, and a width `exp(tw) * stride`. A score is
    `sqrt(class * objectness)`, with both clamped from 0 to 1. After NMS, `gather_rows` picks the
    `Keypoints` of the kept boxes.
    """
    cells, grids = _heads.lay_out_grids(input_size, strides)
    inputs = {"Scores": Scores, "Objectness": Objectness, "Boxes": Boxes, "Points": Points}
    for name, tensors in inputs.items():
        if len(tensors) != len(strides):
            raise InvalidArgumentError(
                f"{name} has {len(tensors)} tensors, but must have one for each of "
                f"strides = {strides}"
            )
    images, _, classes = Scores[0].data.shape
    points, odd = divmod(Points[0].data.shape[2], 2)
    if odd:
        raise InvalidArgumentError(
            f"Points[0] has shape {list(Points[0].data.shape)}, "
            "but its last dimension must be even: an x and a y for each point"
        )
    for (name, tensors), channels in zip(inputs.items(), (classes, 1, 4, 2 * points), strict=True):
        for index, (tensor, count) in enumerate(zip(tensors, cells, strict=True)):
            if tensor.data.shape != (images, count, channels):
                raise InvalidArgumentError(
                    f"{name}[{index}] has shape {list(tensor.data.shape)}, but must be "
                    f"{[images, count, channels]} for input_size = {input_size} "
                    f"and strides = {strides}"
                )
    outputs = _heads.outputs(images, classes, sum(cells))
    outputs["Keypoints"] = Output((images, sum(cells), points, 3))
    arrays = ([tensor.data for tensor in tensors] for tensors in inputs.values())
    return Plan(outputs, "decode_landmark_boxes", (*arrays, outputs["Scores"].shape, points, grids))
