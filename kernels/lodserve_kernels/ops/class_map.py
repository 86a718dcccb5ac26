import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._cells import INPUT_SIZE, TRANSFORM, check_grid, checked_transform
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor

_BYTES_PER_CHANNEL = 128  # Two of the widest vectors.
_BYTES_PER_CELL = 8
_BYTES_PER_COLUMN = 20


@operator(
    inputs=[
        Slot("X", "`[N, C, h, w]` or `[N, h, w, C]`: each class's scores.", rank=(4, 4)),
        TRANSFORM,
    ],
    outputs=[
        Slot(
            "Out",
            "`[total pixels]`: each source pixel's class, row by row. Reshape an image's sequence "
            "to its height and width. The dtype is int32 only for more than 256 classes.",
            ("uint8", "int32"),
            rank=(1, 1),
            lod_levels=(1, 1),
        )
    ],
    attrs=[
        INPUT_SIZE,
        Attr("layout", str, "The order of the axes of `X`.", "NCHW", choices=("NCHW", "NHWC")),
        Attr(
            "threshold",
            float,
            "For a single channel: the class is 1 above this, and 0 elsewhere. Use 0 for logits.",
            0.5,
        ),
    ],
    lod="`Out` gets one level, with a sequence for each image.",
    example=Example(
        {"X": [[[[0.9, 0.2]], [[0.1, 0.8]]]], "Transform": [[0.5, 0.5, 0.0, 0.0, 4.0, 2.0]]},
        {"input_size": [1, 2]},
    ),
)
def class_map(
    X: Tensor, Transform: Tensor, input_size: list[int], layout: str, threshold: float
) -> Plan:
    """Gives the class of each pixel of the source images, from a segmentation model's scores.

    Padding is left out, the scores are resized bilinearly to the source, and the best class wins.
    A tie goes to the lower class, and NaN is the lowest score. Pixels that a `center_crop` cut off
    take the scores of the nearest edge.
    """
    x, channels_last = X.data, layout == "NHWC"
    check_grid("X", x, input_size)
    shape = (x.shape[0], x.shape[3], *x.shape[1:3]) if channels_last else x.shape
    images, channels, _, width = shape
    if channels >= 2**31:
        raise InvalidArgumentError(f"X has {channels} classes, which int32 cannot number")
    transform = checked_transform(Transform.data, "X", images)
    widths, heights = transform[:, 4:].astype(np.int64).T
    offsets = offsets_of(widths * heights)
    dtype = "uint8" if channels <= 256 else "int32"
    scratch = _BYTES_PER_CHANNEL * channels + _BYTES_PER_CELL * width
    return Plan(
        {"Out": Output((offsets.item(-1),), dtype, (offsets,))},
        f"class_map_{dtype}",
        (x, shape, channels_last, transform, input_size, threshold, WORK_LIMIT),
        scratch=scratch + _BYTES_PER_COLUMN * int(widths.max()) if images else 0,
    )
