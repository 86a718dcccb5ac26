from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rois import image_offsets, rois_num_slot
from lodserve_kernels.plan import WORK_LIMIT, Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "`[N, C, H, W]`: the feature maps.", rank=(4, 4)),
        Slot("ROIs", "`[R, 4]`: regions as (x1, y1, x2, y2), image after image.", rank=(2, 2)),
        rois_num_slot("`[N]`: the number of regions in each image."),
    ],
    outputs=[Slot("Out", "`[R, C, pooled_height, pooled_width]`.", rank=(4, 4))],
    attrs=[
        Attr("pooled_height", int, "The rows of bins in a region.", 1, minimum=1),
        Attr("pooled_width", int, "The columns of bins in a region.", 1, minimum=1),
        Attr("spatial_scale", float, "Turns the coordinates of `ROIs` into those of `X`.", 1.0),
        Attr("sampling_ratio", int, "Samples per bin and axis; below 1, `ceil(bin size)`.", -1),
        Attr("aligned", bool, "Subtract 0.5 from the scaled corners.", False),
    ],
    lod="Without `RoisNum`, the last level of `ROIs` has a sequence for each image. "
    "`Out` has no LoD.",
    example=Example(
        {"X": [[[[0.0, 1.0], [2.0, 3.0]]]], "ROIs": [[0.0, 0.0, 1.0, 1.0]], "RoisNum": [1]},
        {"pooled_width": 2},
    ),
)
def roi_align(
    *,
    X: Tensor,
    ROIs: Tensor,
    RoisNum: Tensor | None,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Plan:
    """Pools regions of feature maps to one size.

    Each region is scaled and cut into equal bins. Unless `aligned`, its sides are first raised to
    at least 1. A bin is the mean of bilinear samples at the centres of a regular grid. A sample
    outside `[-1, H]` by `[-1, W]` counts as 0, and the others are clamped into the map. A bin with
    no samples is 0, as is a region whose position or size is NaN or infinite.
    """
    x, rois = X.data, ROIs.data
    if rois.shape[1] != 4:
        raise InvalidArgumentError(
            f"ROIs has shape {list(rois.shape)}, but a region must have 4 coordinates"
        )
    offsets = image_offsets("ROIs", ROIs, RoisNum)
    if len(offsets) - 1 != len(x):
        source = "the LoD of ROIs" if RoisNum is None else "RoisNum"
        raise InvalidArgumentError(
            f"{source} describes {len(offsets) - 1} images, but must describe those of X ({len(x)})"
        )
    pooled = (pooled_height, pooled_width)
    return Plan(
        {"Out": Output((len(rois), x.shape[1], *pooled))},
        "roi_align",
        (x, rois, offsets, x.shape, *pooled, spatial_scale, sampling_ratio, aligned, WORK_LIMIT),
        # One region's taps: for each cell and each bin along either axis.
        scratch=32 * sum(x.shape[2:]) + 80 * sum(pooled) if x.size and rois.size else 0,
    )
