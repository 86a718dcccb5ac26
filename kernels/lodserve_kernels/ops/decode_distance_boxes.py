from lodserve_kernels.declaration import operator
from lodserve_kernels.ops import _heads
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

# The kernel's scratch space holds this many.
_MAX_BINS = 64


@operator(
    inputs=[
        Slot("Scores", "`[N, m, C]` each: class probabilities.", rank=(3, 3), is_list=True),
        Slot(
            "Distances",
            f"`[N, m, 4 * bins]` each: left, top, right and bottom logits; 1 to {_MAX_BINS} bins.",
            rank=(3, 3),
            is_list=True,
        ),
    ],
    outputs=_heads.OUTPUTS,
    attrs=[
        Attr("strides", int, "Each grid's cell size in pixels.", is_list=True, minimum=1),
        _heads.INPUT_SIZE,
        Attr("cell_offset", float, "Where distances start within a cell; 0.5 is its centre.", 0.5),
    ],
    lod=_heads.LOD,
    example=Example(
        {"Scores": [[[0.25, 0.75]]], "Distances": [[[0.0] * 8]]},
        {"strides": [8], "input_size": [8, 8]},
    ),
)
def decode_distance_boxes(
    Scores: list[Tensor],
    Distances: list[Tensor],
    strides: list[int],
    input_size: list[int],
    cell_offset: float,
) -> Plan:
    """Turns distance distributions, as PicoDet and PP-YOLOE give, into boxes and scores for NMS.

    Both inputs hold one tensor for each stride, or both hold a single one with the strides joined
    in order. A grid's size is `input_size / stride`, rounded up, and its `m` cells go row by row.

    A side lies `stride * sum(i * softmax(logits)[i])` pixels from `(cell + cell_offset) * stride`.
    It is NaN where that softmax is. Boxes are not clipped, and scores are only rearranged.
    """
    cells, grids = _heads.lay_out_grids(input_size, strides)
    if len(Scores) != len(Distances) or len(Scores) not in (1, len(strides)):
        raise InvalidArgumentError(
            f"Scores has {len(Scores)} tensors and Distances {len(Distances)}, but both must have "
            f"one for each of strides = {strides}, or both a single one"
        )
    images, _, classes = Scores[0].data.shape
    sides = Distances[0].data.shape[2]
    if sides % 4 or not 1 <= sides // 4 <= _MAX_BINS:
        raise InvalidArgumentError(
            f"Distances[0] has shape {list(Distances[0].data.shape)}, "
            f"but its last dimension must be 4 * bins, with 1 to {_MAX_BINS} bins"
        )
    counts = cells if len(Scores) > 1 else [sum(cells)]
    for name, tensors, channels in (("Scores", Scores, classes), ("Distances", Distances, sides)):
        for index, (tensor, count) in enumerate(zip(tensors, counts, strict=True)):
            if tensor.data.shape != (images, count, channels):
                raise InvalidArgumentError(
                    f"{name}[{index}] has shape {list(tensor.data.shape)}, but must be "
                    f"{[images, count, channels]} for input_size = {input_size} "
                    f"and strides = {strides}"
                )
    outputs = _heads.outputs(images, classes, sum(cells))
    arrays = [score.data for score in Scores], [distance.data for distance in Distances]
    return Plan(
        outputs,
        "decode_distance_boxes",
        (*arrays, outputs["Scores"].shape, sides // 4, grids, cell_offset),
    )
