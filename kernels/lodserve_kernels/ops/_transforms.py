"""What the operators that map results back to their source images share."""

from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

TRANSFORM = Slot(
    "Transform",
    "`[N, 6]`: (scale_x, scale_y, offset_x, offset_y, source_width, source_height), "
    "as `prepare_image` gives.",
    rank=(2, 2),
)
CLIP = Attr("clip", bool, "Keeps x from 0 to source_width, and y to source_height.", True)
LOD = "The last level of `X` has a sequence per image; one image needs none. `Out` keeps it."


def images_of(X: Tensor, transform: Array) -> tuple[Array | None, int]:
    """The offsets of each image's rows, or None for one image without a LoD, and their number."""
    offsets = X.lod[-1] if X.lod else None
    images = 1 if offsets is None else len(offsets) - 1
    if transform.shape != (images, 6):
        reason = "a row for each sequence of X" if X.lod else "X has no LoD, so it is one image"
        raise InvalidArgumentError(
            f"Transform has shape {list(transform.shape)}, but must be [{images}, 6]: {reason}"
        )
    return offsets, images
