"""Turns Pillow's images into what an image input takes, without importing Pillow.

An array made of an image loses its palette, its orientation and the meaning of its channels. Any
other input still gets that array, so the caller must say which inputs are image inputs.
"""

import io
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lodserve_proto.errors import InvalidArgumentError

_ORIENTATION = 0x0112
_TIFF_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "F")


def has_image_objects(inputs: object) -> bool:
    """Whether `with_images_encoded` could change anything."""
    if "PIL.Image" not in sys.modules or not isinstance(inputs, Mapping):
        return False
    return any(map(_holds_image, inputs.values()))


def with_images_encoded(inputs: Mapping[str, Any], image_slots: Collection[str]) -> dict[str, Any]:
    """Returns the inputs, with each image object in those slots as a file's bytes or as a frame."""
    encoded = dict(inputs)
    for slot, value in inputs.items():
        if slot in image_slots and _holds_image(value):
            items = value if isinstance(value, list | tuple) else [value]
            try:
                encoded[slot] = [_encoded(item) if _is_image(item) else item for item in items]
            except (OSError, ValueError) as error:
                raise InvalidArgumentError(f"input {slot}: cannot read an image: {error}") from None
    return encoded


def _is_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _holds_image(value: object) -> bool:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str):
        return any(map(_is_image, value))
    return _is_image(value)


def _encoded(image: Any) -> Any:
    if _is_unread_jpeg(image):
        image.fp.seek(0)
        return image.fp.read()
    image.load()  # This applies a TIFF's orientation, and finds EXIF that follows a PNG's pixels.
    orientation = orientation_of(image)
    if image.mode.startswith("I;16"):
        return _as_16_bit_png(image, orientation)
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    elif image.mode not in _TIFF_MODES:
        image = image.convert("RGB")
    if image.mode in ("RGB", "L") and orientation == 1:
        return np.asarray(image)
    # TIFF holds all these modes uncompressed. A copy has none of the tags of the image's own file.
    file = io.BytesIO()
    image.copy().save(file, "TIFF", compression="raw", tiffinfo={_ORIENTATION: orientation})
    return file.getvalue()


def _as_16_bit_png(image: Any, orientation: int) -> bytes:
    """Pillow's conversions would clip these samples, and only PNG keeps a transparent value."""
    pillow, file = sys.modules["PIL.Image"], io.BytesIO()
    exif = pillow.Exif()
    exif[_ORIENTATION] = orientation
    pillow.fromarray(np.asarray(image).astype("<u2")).save(
        file, "PNG", compress_level=0, exif=exif, transparency=image.info.get("transparency")
    )
    return file.getvalue()


def _is_unread_jpeg(image: Any) -> bool:
    """Such an image still equals its file, which the server can decode at a reduced size."""
    return bool(
        image.format in ("JPEG", "MPO")
        and image.fp
        and image.tile
        and not image.decoderconfig  # `draft` sets this.
        and image.tell() == 0
    )


def orientation_of(image: Any) -> int:
    """Returns the EXIF orientation, from 1 to 8."""
    try:
        orientation = image.getexif().get(_ORIENTATION, 1)
        return int(orientation) if orientation in range(1, 9) else 1
    except Exception:  # If the metadata is damaged, use the image as stored, as viewers do.
        return 1
