"""Decodes an image to upright 8-bit pixels. Importing this module needs Pillow."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.image_objects import orientation_of
from lodserve_server.pipelines.image_formats import WHITE, Colour, ImageSource, format_of
from lodserve_server.pipelines.image_readers import READERS, lacks_decoder
from lodserve_server.pipelines.memory import Reservation

try:
    from lodserve_kernels._native import stop_if_cancelled
except ModuleNotFoundError:

    def stop_if_cancelled() -> None:
        """A client-only install decodes only for `call --draw`, which nothing cancels."""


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
# With these orientations, the first stored row is the last row or column of the upright image.
_LAST_FIRST = (3, 4, 6, 7)
# Colours are converted in bands of this many pixels, so that no whole copy of the image is made.
_BAND_PIXELS = 1 << 16
# A decoder's tables and a band's copies take this much, and its rows this much for each column.
_FIXED_SCRATCH, _SCRATCH_PER_COLUMN, _SCRATCH_PER_ROW = 3 << 20, 256, 16


class EncodedImage:
    """An image of which only the header has been read. `decode` may succeed once.

    Error messages start with `name`. Whatever is large is first reserved from `memory`.
    """

    def __init__(self, file: ImageSource, name: str, memory: Reservation | None = None) -> None:
        self._name, self._memory = name, memory or Reservation()
        self._format = format_of(file, name)
        if lacks_decoder(self._format):
            raise InvalidArgumentError(
                f"{name} is a HEIC image, which the server decodes only with pi-heif: "
                "install lodserve with its extra [heic]"
            )
        self._reader = READERS[self._format]
        what = f"reading {name}, a {self._format} file of {len(file):,} bytes"
        with self._memory.borrow(2 * len(file), what), self._reading():
            # An array is copied, as its sender may still write to it through shared memory.
            self._file = self._reader.strip(file if isinstance(file, bytes) else file.tobytes())
            self._header = self._reader.header(self._file)
        if self._file.data is not file:
            self._memory.take(len(self._file.data), what)
        self.stored_width, self.stored_height = self._header.width, self._header.height

    def decode(
        self,
        at_least: tuple[int, int] | None = None,
        *,
        rgbx: bool = False,
        background: Colour | None = WHITE,
        memory: Reservation | None = None,
    ) -> tuple[Array, tuple[int, int]]:
        """Returns the pixels as `[H, W, 3]` RGB, and the upright height and width at full size.

        A JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, if that still covers the height and
        width in `at_least`. With `rgbx`, the pixels have an unused fourth channel, which saves
        repacking them. Alpha is blended on `background`, or dropped if that is None. `memory`
        replaces the reservation that the header was read with.
        """
        file, header, memory = self._file, self._header, memory or self._memory
        image, stored, orientation = header.image, (header.height, header.width), file.orientation
        height, width = stored
        is_direct = False
        if image and self._format == "JPEG":
            if at_least and (scale := _reduction(stored, at_least, orientation)) > 1:
                image.draft(None, (width // scale, height // scale))
                width, height = image.size
            is_direct = rgbx and image.mode == "RGB" and orientation == 1

        kept = width * height * (3 + rgbx)
        # The decoder has freed its own memory by the time that the result is allocated.
        peak = width * height * header.pixel_size + max(header.scratch, 0 if is_direct else kept)
        peak += _FIXED_SCRATCH + _SCRATCH_PER_COLUMN * header.width + _SCRATCH_PER_ROW * height
        what = f"decoding {self._name}, a {header.width}x{header.height} {self._format} image"
        with memory.borrow(peak - kept, what):
            memory.take(kept, what)
            del self._file, self._header  # Pillow's copy of the pixels is then freed on return.
            with self._reading():
                if image is None:
                    image = self._reader.open(io.BytesIO(file.data))
                    orientation = orientation_of(image)
                if is_direct:
                    return _decoded_in_place(image), stored
                image.load()
                if image.size != (width, height):
                    raise ValueError("its pixels and its header differ in size")
                if self._format == "BMP" and _has_blank_alpha(image):
                    background = None  # Many programs leave a BMP's fourth byte at 0.
                pixels = _upright_pixels(image, orientation, 3 + rgbx, background)
                del image, header
        return pixels, _upright(stored, orientation)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, LodserveError):
            raise
        except Exception as error:  # Pillow's parsers raise many kinds of exception.
            reason = re.sub(r"""\bb(['"]).*\1""", "...", str(error).strip())[:200]
            raise InvalidArgumentError(
                f"{self._name} is a truncated, damaged or unsupported {self._format} file: {reason}"
            ) from None


def _upright(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (stored[1], stored[0]) if orientation >= 5 else stored


def _reduction(stored: tuple[int, int], at_least: tuple[int, int], orientation: int) -> int:
    size = _upright(stored, orientation)
    for scale in (8, 4, 2):
        # If the scale does not divide the size, the last pixel covers only part of a block.
        # Flipping would move that pixel to the front and shift all the others.
        shifts = orientation != 1 and (size[0] % scale or size[1] % scale)
        if size[0] // scale >= at_least[0] and size[1] // scale >= at_least[1] and not shifts:
            return scale
    return 1


def _decoded_in_place(image: Image.Image) -> Array:
    """Pillow stores RGB in four bytes, so it can decode a JPEG straight into an array."""
    pixels = np.zeros((image.height, image.width, 4), np.uint8)
    image.im = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im
    image.load()
    return pixels


def _has_blank_alpha(image: Image.Image) -> bool:
    return image.mode == "RGBA" and image.getbbox(alpha_only=True) is None


def _upright_pixels(
    image: Image.Image, orientation: int, channels: int, background: Colour | None
) -> Array:
    width, height = image.size
    pixels = np.empty((*_upright((height, width), orientation), channels), np.uint8)
    levels = _levels_of(image)
    rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, rows):
        stop_if_cancelled()
        bottom = min(top + rows, height)
        band = image.crop((0, top, width, bottom))
        band = _as_rgb(_as_8_bit(band, levels) if levels else band, background)
        if orientation in _ORIENTATIONS:
            band = band.transpose(_ORIENTATIONS[orientation])
        is_last_first = orientation in _LAST_FIRST
        span = slice(height - bottom, height - top) if is_last_first else slice(top, bottom)
        place = pixels[:, span] if orientation >= 5 else pixels[span]
        packed = band.tobytes("raw", "RGBX"[:channels])
        place[:] = np.frombuffer(packed, np.uint8).reshape(place.shape)
    return pixels


def _levels_of(image: Image.Image) -> float | None:
    """Returns the value at which deep grey samples would reach 256, or None for other images."""
    if image.mode.startswith("I;16"):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])
        return float(1 << bits[0])
    if image.mode not in ("I", "F"):
        return None
    # Such a file does not say which value is white, so the smallest usual range that fits is taken.
    low, high = np.ravel(image.getextrema())
    if not 0 <= low <= high < 65536:
        raise ValueError(f"its samples range from {low:g} to {high:g}, outside 0 to 65535")
    return 256 / 255.5 if image.mode == "F" and high <= 1 else 256 if high < 256 else 65536


def _as_8_bit(band: Image.Image, levels: float) -> Image.Image:
    """Pillow's own conversion would clip deep grey rather than scale it."""
    samples = np.asarray(band)
    grey = Image.fromarray(np.nan_to_num(samples * np.float32(256 / levels)).astype(np.uint8))
    if "transparency" in band.info:
        grey.putalpha(Image.fromarray(samples != band.info["transparency"]))
    return grey


def _as_rgb(band: Image.Image, background: Colour | None) -> Image.Image:
    if background and band.has_transparency_data:
        band = band.convert("RGBA")
        blended = Image.new("RGB", band.size, background)
        blended.paste(band, mask=band)
        return blended
    band.info.pop("transparency", None)
    return band if band.mode == "RGB" else band.convert("RGB")
