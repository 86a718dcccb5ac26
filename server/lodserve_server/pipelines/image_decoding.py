"""From an encoded image to upright 8-bit pixels. Importing this needs Pillow."""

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

# Pillow warns of damaged metadata. Catching that around each decode would not be thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Not Image.open, which has other decoders and a pixel limit of its own.
_FORMATS: list[tuple[str, bytes, Callable[[io.BytesIO], ImageFile.ImageFile]]] = [
    ("JPEG", rb"\xff\xd8\xff", JpegImageFile),
    ("PNG", rb"\x89PNG", PngImageFile),
    ("WebP", rb"(?s)RIFF....WEBP", WebPImageFile),
    ("BMP", rb"BM", BmpImageFile),
]
# By EXIF orientation. From 5 on, they swap the sides.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class EncodedImage:
    """Reads only the header, until its one call to `decode`. Errors start with `name`."""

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
        """The pixels as `[H, W, 3]` RGB, and the upright height and width at full size.

        A JPEG may come at 1/2, 1/4 or 1/8 of that, if it still has the height and width `at_least`.
        With `rgbx`, there may be a fourth channel that means nothing, which saves repacking.
        """
        image: Image.Image = self._image
        del self._image  # Or Pillow's copy of the pixels would live as long as this object.
        with self._reading():
            if self._format != "JPEG":
                image.load()  # A PNG's EXIF may follow its pixels.
            orientation = _orientation(image)
            size = (image.width, image.height) if orientation >= 5 else (image.height, image.width)
            if at_least and (scale := _reduction(size, at_least, orientation)) > 1:
                image.draft(None, (image.width // scale, image.height // scale))
            if orientation in _TURNS:
                image = image.transpose(_TURNS[orientation])
            return _pixels(_as_rgb(image), rgbx), size

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Pillow's parsers raise many kinds.
            raise InvalidArgumentError(
                f"{self._name} is a truncated, damaged or unsupported {self._format} file: {error}"
            ) from None


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _TURNS else 1
    except Exception:  # Viewers show a photo whose metadata is damaged, as it is stored.
        return 1


def _reduction(size: tuple[int, int], at_least: tuple[int, int], orientation: int) -> int:
    for scale in (8, 4, 2):
        # A part-filled last pixel, once flipped to the front, would shift all the others.
        shifts = orientation != 1 and (size[0] % scale or size[1] % scale)
        if size[0] // scale >= at_least[0] and size[1] // scale >= at_least[1] and not shifts:
            return scale
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale.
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
        if image.im is storage:  # Older versions replace it.
            return pixels
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(shape)
