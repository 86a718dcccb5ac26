"""Decodes an image to upright 8-bit pixels. Importing this module needs Pillow."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError

# Pillow warns of damaged metadata. The filter is global, because setting one around each decode is
# not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")

# The decoders are called directly, as Image.open allows more formats and has its own pixel limit.
_FORMATS: list[tuple[str, bytes, Callable[[io.BytesIO], ImageFile.ImageFile]]] = [
    ("JPEG", rb"\xff\xd8\xff", JpegImageFile),
    ("PNG", rb"\x89PNG", PngImageFile),
    ("WebP", rb"(?s)RIFF....WEBP", WebPImageFile),
    ("BMP", rb"BM", BmpImageFile),
]
# Each EXIF orientation maps to the transform that makes the image upright. Orientations 5 to 8 swap
# its width and height.
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class EncodedImage:
    """An image of which only the header has been read. `decode` may be called once.

    Error messages start with `name`.
    """

    def __init__(self, data: bytes, name: str) -> None:
        self._name = name
        found = next((entry for entry in _FORMATS if re.match(entry[1], data)), None)
        if found is None:
            hint = f"it starts with {data[:12]!r}" if data else "it is empty"
            raise InvalidArgumentError(f"{name} is not a JPEG, PNG, WebP or BMP image: {hint}")
        self._format, _, read_header = found
        with self._reading():
            self._image = read_header(io.BytesIO(data))
        self.stored_width, self.stored_height = self._image.size

    def decode(
        self, at_least: tuple[int, int] | None = None, *, rgbx: bool = False
    ) -> tuple[Array, tuple[int, int]]:
        """Returns the pixels as `[H, W, 3]` RGB, and the upright height and width at full size.

        A JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, if that still covers the height and
        width in `at_least`. With `rgbx`, the pixels may have an unused fourth channel, which saves
        repacking them.
        """
        image: Image.Image = self._image
        # Drop the reference, so that Pillow's copy of the pixels is freed on return.
        del self._image
        with self._reading():
            if self._format != "JPEG":
                image.load()  # A PNG's EXIF may follow its pixels.
            orientation = _orientation(image)
            size = (image.width, image.height) if orientation >= 5 else (image.height, image.width)
            if at_least and (scale := _reduction(size, at_least, orientation)) > 1:
                image.draft(None, (image.width // scale, image.height // scale))
            if orientation in _ORIENTATIONS:
                image = image.transpose(_ORIENTATIONS[orientation])
            return _pixels(_as_rgb(image), rgbx), size

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Pillow's parsers raise many kinds of exception.
            raise InvalidArgumentError(
                f"{self._name} is a truncated, damaged or unsupported {self._format} file: {error}"
            ) from None


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _ORIENTATIONS else 1
    except Exception:  # If the metadata is damaged, use the image as stored, as viewers do.
        return 1


def _reduction(size: tuple[int, int], at_least: tuple[int, int], orientation: int) -> int:
    for scale in (8, 4, 2):
        # If the scale does not divide the size, the last pixel covers only part of a block.
        # Flipping would move that pixel to the front and shift all the others.
        shifts = orientation != 1 and (size[0] % scale or size[1] % scale)
        if size[0] // scale >= at_least[0] and size[1] // scale >= at_least[1] and not shifts:
            return scale
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey rather than scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def _pixels(image: Image.Image, rgbx: bool) -> Array:
    if not rgbx:
        return np.asarray(image)
    shape = (image.height, image.width, 4)
    if isinstance(image, JpegImageFile):
        # Pillow stores RGB in four bytes, so it can decode straight into an array.
        pixels = np.zeros(shape, np.uint8)
        storage = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im
        image.im = storage
        image.load()
        if image.im is storage:  # Older versions of Pillow decode into new storage instead.
            return pixels
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(shape)
