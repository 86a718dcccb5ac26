"""Tells encoded images from frames, and one format from another. Nothing here needs Pillow."""

import re
from collections.abc import Iterable, Iterator

from lodserve_kernels.pixel_formats import frame_shape, is_batch
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

# An encoded file is bytes or a uint8 array of rank 1. A frame has a higher rank.
ImageSource = Array | bytes
Colour = tuple[int, int, int]

WHITE: Colour = (255, 255, 255)

_HEAD_SIZE = 256
# The first match counts. Each signature is long enough that a row of pixels is unlikely to match.
_REFUSED = {
    "a camera's raw file": rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIRO\x08\0|IIU\0\x18\0",
    "a PDF document": rb"%PDF-",
    "a PostScript document": rb"%!PS-",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<\?xml.*|<!--.*)?<(!DOCTYPE )?svg",
    "a JPEG XL image": rb"\0\0\0\x0cJXL ",
    "a JPEG 2000 image": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "a Photoshop document": rb"8BPS\0",
    "an OpenEXR image": rb"v/1\x01\x02",
    "a Netpbm image": rb"P[1-6]\s+(#|\d+\s+\d)",
    "a QOI image": rb"qoif\0",
    "a DICOM file": rb".{128}DICM",
    "a NumPy file": rb"\x93NUMPY",
    "a ZIP archive": rb"PK\x03\x04",
    "gzip data": rb"\x1f\x8b\x08[\0\x08]",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ",
}
_DECODED = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"\0\0..ftyp(avi[fs]|(mif1|msf1|miaf)(....){1,8}avi[fs])",
    "HEIC": rb"\0\0..ftyp(he[iv][cxms]|mif1|msf1)",
    "TIFF": rb"II[*+]\0(?!....CR)|MM\0[*+]",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
}
# These only explain a refusal. Pixels could look like them.
_GUESSED = {
    "empty": rb"\Z",
    "a JPEG XL image": rb"\xff\x0a",
    "an icon": rb"\0\0\x01\0[^\0]\0",
    "a data URL (decode its base64 part)": rb"data:[a-z]+/",
    "base64 text (decode it)": rb"/9j/|iVBOR|UklGR|R0lGOD|[A-Za-z0-9+/\r\n]{64,}=*\s*\Z",
    "a URL (send the file's bytes)": rb"[a-z]+://",
    "an HTML or XML document": rb"\s*<[!?a-zA-Z]",
    "JSON text": rb'\s*[{\[]\s*["{]',
    "a path (send the file's bytes)": rb"[^\0-\x1f]+\.[A-Za-z]\w{1,4}\s*\Z",
    "text": rb"[\t\r\n -~]+\Z",
}
_SIGNED = re.compile(b"|".join([*_DECODED.values(), *_REFUSED.values()]), re.DOTALL)


def format_of(file: ImageSource, name: str) -> str:
    """Returns the name of a format that we decode, or raises an error that says what it is."""
    head = bytes(file[:_HEAD_SIZE])
    if decoded := _first_match(_DECODED, head):
        return decoded
    found = _first_match(_REFUSED, head) or _first_match(_GUESSED, head) or "of no known format"
    message = f"{name} is {found}, but must be a JPEG, PNG, WebP, AVIF, HEIC, TIFF, GIF or BMP file"
    if not isinstance(file, bytes):
        message += ", or a frame of shape [H, W] or [H, W, C]"
    raise InvalidArgumentError(message)


def is_file(source: ImageSource) -> bool:
    return isinstance(source, bytes) or source.ndim == 1


def images_in(tensors: Iterable[Tensor], pixel_format: str | None = None) -> Iterator[ImageSource]:
    """Yields the files and frames of an image input, in the order in which they are numbered."""
    for tensor in tensors:
        yield from _images(tensor.data, pixel_format)


def count_images(tensors: Iterable[Tensor], pixel_format: str | None) -> int:
    return sum(len(_images(tensor.data, pixel_format)) for tensor in tensors)


def _images(data: Array, pixel_format: str | None) -> Array:
    """Returns a view of `data` whose first axis runs over its images."""
    if data.dtype == object:
        return data.reshape(-1)
    if data.size and data.dtype == "uint8" and data.ndim > 1:
        is_line = data.size in data.shape
        rows = data.reshape(1, -1) if is_line else data
        is_frame = pixel_format and not is_line and frame_shape(data.shape, pixel_format)
        # A batch may have a file in each row. Its ends are enough to tell it from a grey frame.
        if rows.ndim == 2 and not is_frame and _is_signed(rows[0]) and _is_signed(rows[-1]):
            return rows
    return data if is_batch(data.shape, pixel_format) or data.shape == (0,) else data[None]


def _is_signed(row: Array) -> bool:
    return bool(_SIGNED.match(row[:_HEAD_SIZE].tobytes()))


def _first_match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name in patterns if re.match(patterns[name], head, re.DOTALL)), None)
