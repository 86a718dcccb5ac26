"""How each format is opened, and what its decoder allocates. Importing this module needs Pillow.

The decoders are called directly, as Image.open allows more formats and has its own pixel limit.
tests/pipelines/test_image_memory.py measures the peaks that the figures here must cover.
"""

import ctypes
import io
import logging
import re
import struct
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from PIL import AvifImagePlugin, Image, _imaging
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from lodserve_server.pipelines import image_metadata
from lodserve_server.pipelines.image_metadata import Stripped

# Pillow warns of damaged metadata. The filter is global, because setting one around each decode is
# not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")
# The decoder would otherwise start a thread for each core, whatever the core plan says.
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
# Pillow and libtiff would write a line to our log for each fault in a caller's TIFF.
logging.getLogger("PIL.TiffImagePlugin").disabled = True
with suppress(AttributeError):  # Pillow can be built without libtiff.
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


class Header(NamedTuple):
    width: int
    height: int
    # The bytes that the decoder holds at its peak, beside the image that it fills.
    scratch: int = 0
    # The bytes of a pixel in that image.
    pixel_size: int = 4
    # The opened image, if it holds too little memory to be worth opening again.
    image: Image.Image | None = None


class Reader(NamedTuple):
    open: Callable[[io.BytesIO], Image.Image]
    # It must allocate nothing in proportion to the number of pixels.
    header: Callable[[Stripped], Header]
    strip: Callable[[bytes], Stripped] = Stripped


class _WebP(WebPImageFile):
    def load_prepare(self) -> None:
        del self._decoder  # Its two canvases need not be alive beside the image.
        super().load_prepare()


class _Avif(AvifImagePlugin.AvifImageFile):
    def load_prepare(self) -> None:
        del self._decoder  # Its planes need not be alive beside the image.
        super().load_prepare()


class _Gif(GifImageFile):
    # Pillow would allocate what replaces the first frame as soon as it opens the file.
    disposal_method: Any = property(lambda self: 0, lambda self, method: None)


class _Tiff(TiffImageFile):
    """Leaves the orientation to its caller, and parses no other metadata."""

    def _setup(self) -> None:
        orientation = self.tag_v2.pop(Tag.Orientation, 1)
        for tag in (Tag.XResolution, Tag.YResolution, Tag.InterColorProfile):
            if tag in self.tag_v2:
                del self.tag_v2[tag]
        self._stated = Image.Exif()
        self._stated[Tag.Orientation] = orientation
        super()._setup()

    def getexif(self) -> Image.Exif:
        return self._stated

    def load_end(self) -> None:
        pass


def lacks_decoder(kind: str) -> bool:
    return kind == "HEIC" and find_spec("pi_heif") is None


def _open_heic(file: io.BytesIO) -> Image.Image:
    from pi_heif import HeifImageFile, options

    # Tiles are then decoded in turn. The codec still starts one thread, which inherits the worker's
    # cores and runs while the worker waits.
    options.DECODE_THREADS = 0
    options.THUMBNAILS = options.DEPTH_IMAGES = options.AUX_IMAGES = False
    image: Image.Image = HeifImageFile(file)
    return image


def _header_of(image: Image.Image, scratch: int = 0) -> Header:
    pixel_size = 1 if image.mode in ("1", "L", "P") else 2 if "I;16" in image.mode else 4
    return Header(*image.size, scratch, pixel_size)


def _jpeg_header(file: Stripped) -> Header:
    image = JpegImageFile(io.BytesIO(file.outline))
    image.fp, image.decodermaxblock = io.BytesIO(file.data), len(file.data)
    scratch = 0
    if image.info.get("progressive") or file.has_more_scans:
        # The decoder keeps every coefficient, in two bytes, even when it reduces the size.
        across, down = (max(layer[axis] for layer in image.layer) for axis in (1, 2))
        units = -(-image.width // (8 * across)) * -(-image.height // (8 * down))
        scratch = units * sum(h * v for _, h, v, _ in image.layer) * 64 * 2
    return _header_of(image, scratch)._replace(image=image)


def _png_header(file: Stripped) -> Header:
    image = PngImageFile(io.BytesIO(file.data))
    return _header_of(image)._replace(image=image)


def _webp_header(file: Stripped) -> Header:
    """Reads the size itself, since Pillow allocates two canvases when it opens the file."""
    data = file.data
    if data[12:16] == b"VP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    elif data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif data[12:16] == b"VP8X":
        sides = struct.unpack_from("3s3s", data, 24)
        width, height = (int.from_bytes(side, "little") + 1 for side in sides)
    else:
        raise ValueError("it has no image chunk")
    return Header(width, height, 9 * width * height + 2 * len(data))


def _avif_header(file: Stripped) -> Header:
    image = _Avif(io.BytesIO(file.data))
    # Each av1C property has a flag for more than 8 bits, and one for halved chroma.
    flags = [found[1][0] for found in re.finditer(rb"av1C\x81.(.)", file.data, re.DOTALL)]
    depth = 2 if any(flag & 0x40 for flag in flags) else 1
    planes = (1.5 if all(flag & 0x04 for flag in flags) else 3) + (image.mode == "RGBA")
    # Film grain and grids need the planes twice. Pillow then makes two copies of the pixels.
    per_pixel = 2 * planes * depth + 2 * len(image.mode) - 3
    return Header(*image.size, int(per_pixel * _padded_area(image)) + 2 * len(file.data))


def _heic_header(file: Stripped) -> Header:
    image = _open_heic(io.BytesIO(file.data))
    depth = 2 if image.info["bit_depth"] > 8 else 1
    planes = (1.5 if image.info.get("chroma") == 420 else 3) + (image.mode == "RGBA")
    # libheif copies the codec's planes, and converts them in several passes.
    per_pixel = 2 * planes * depth + 5
    return Header(*image.size, int(per_pixel * _padded_area(image)) + 3 * len(file.data))


def _padded_area(image: Image.Image) -> int:
    """Video codecs work on whole blocks."""
    return (image.width + 128) * (image.height + 128)


def _tiff_header(file: Stripped) -> Header:
    image = _Tiff(io.BytesIO(file.data))
    tags = image.tag_v2
    # libtiff decodes a whole strip or tile at once. A tile may be larger than the image.
    width = int(tags.get(Tag.TileWidth, image.width))
    rows = min(image.height, int(tags.get(Tag.RowsPerStrip, image.height)))
    height = int(tags.get(Tag.TileLength, rows))
    bits = max(tags.get(Tag.BitsPerSample, [1])) * int(tags.get(Tag.SamplesPerPixel, 1))
    # These codecs keep a copy of the block, or more, for themselves.
    copies = 4 if re.search("jpeg|webp|lzma|zstd", image.info["compression"]) else 1
    block = abs(width * height) * max(image.mode == "RGB" and 4, -(-bits // 8))
    return _header_of(image, copies * block + len(file.data))


def _gif_header(file: Stripped) -> Header:
    return _header_of(_Gif(io.BytesIO(file.data)))


def _bmp_header(file: Stripped) -> Header:
    image = BmpImageFile(io.BytesIO(file.data))
    is_run_length = image.info["compression"] in (1, 2)
    return _header_of(image, 3 * image.width * image.height * is_run_length)


READERS = {
    "JPEG": Reader(JpegImageFile, _jpeg_header, image_metadata.strip_jpeg),
    "PNG": Reader(PngImageFile, _png_header, image_metadata.strip_png),
    "WebP": Reader(_WebP, _webp_header),
    "AVIF": Reader(_Avif, _avif_header, image_metadata.strip_heif),
    "HEIC": Reader(_open_heic, _heic_header, image_metadata.strip_heif),
    "TIFF": Reader(_Tiff, _tiff_header),
    "GIF": Reader(_Gif, _gif_header),
    "BMP": Reader(BmpImageFile, _bmp_header),
}
