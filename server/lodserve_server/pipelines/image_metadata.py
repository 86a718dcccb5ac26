"""Takes the metadata out of a file before Pillow sees it. Importing this module needs Pillow.

Pillow refuses a file over damaged or large metadata, though we use nothing but the orientation.
"""

import io
import re
import struct
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngStream

from lodserve_proto.image_objects import orientation_of

_JPEG_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd8\xff]")
_JPEG_START_OF_SCAN = 0xDA
_JPEG_TABLES = {0xC4, 0xDB}
_JPEG_EMPTY_SCAN = b"\xff\xda\0\2"
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}
# The JFIF and Adobe segments say which colour space the samples are in.
_JPEG_COLOUR_SPACE = re.compile(rb"\xff\xe0..JFIF\0.{9}|\xff\xee..Adobe.{7}", re.DOTALL)
_JPEG_ORIENTATION = re.compile(
    rb"\xff\xe1..(?:Exif\0\0(?P<exif>.*)|http://ns.adobe.com/xap/1.0/\0(?P<xmp>.*))", re.DOTALL
)
_PNG_ORIENTATION = re.compile(rb"eXIf|(tEXt|zTXt|iTXt)(exif|Raw profile type exif|XML:com\.adobe)")
_PNG_MAX_PARSED = 1 << 20
# The lengths that a tRNS chunk may have, by the image's colour type.
_PNG_TRANSPARENCY = {b"\0": range(2, 3), b"\2": range(6, 7), b"\3": range(1, 257)}
_HEIF_METADATA = re.compile(rb"(infe(?:\x02.{5}|\x03.{7})\0\0)(?:Exif|mime)", re.DOTALL)


class Stripped(NamedTuple):
    data: bytes
    orientation: int = 1
    # Whether a JPEG's first scan has only some of its components.
    has_more_scans: bool = False
    # A JPEG's frame header alone. Pillow would parse the tables too, in Python, and never use them.
    outline: bytes = b""


def strip_jpeg(data: bytes) -> Stripped:
    view = memoryview(data)
    info: dict[str, Any] = {}
    kept, outline = bytearray(data[:2]), bytearray(data[:2])
    end, components = 2, 0
    while found := _JPEG_MARKER.search(data, end):
        start, marker = found.start(), found[0][1]
        if marker == _JPEG_START_OF_SCAN:
            scanned = int.from_bytes(data[start + 4 : start + 5])
            return Stripped(
                data if len(kept) == start else b"".join([kept, view[start:]]),
                _orientation_in(info),
                scanned < components,
                bytes(outline) + _JPEG_EMPTY_SCAN,
            )
        end = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        segment = view[start:end]
        if marker in (0xC0, 0xC1, 0xC9):
            components = int.from_bytes(segment[9:10])
        if marker in _JPEG_TABLES or _JPEG_COLOUR_SPACE.match(segment):
            kept += segment
        elif marker not in _JPEG_METADATA:
            kept += segment
            outline += segment
        elif (parts := _JPEG_ORIENTATION.match(segment)) and parts.lastgroup:
            info.setdefault(parts.lastgroup, parts[parts.lastgroup])
    raise ValueError("it ends before its pixels")


def strip_png(data: bytes) -> Stripped:
    # The kept chunks overwrite a copy of the file, which thus never has to grow.
    view, kept, info = memoryview(data), io.BytesIO(data), dict[Any, Any]()
    kept.seek(8)
    start, kind = 8, b""
    while start + 8 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + length + 12
        named = view[start + 4 : end - 4]
        if kind[:1].isupper():  # Only critical chunks begin with a capital.
            kept.write(view[start:end])
        elif kind == b"tRNS" and length in _PNG_TRANSPARENCY.get(data[25:26], ()):
            kept.write(struct.pack(f">I{length + 4}sI", length, bytes(named), zlib.crc32(named)))
        elif length <= _PNG_MAX_PARSED and _PNG_ORIENTATION.match(named):
            with suppress(Exception):
                stream = PngStream(io.BytesIO(named[4:]))
                stream.call(kind, 0, length)
                info = stream.im_info | info
        start = end
    kept.truncate()
    return Stripped(kept.getvalue(), _orientation_in(info))


def strip_heif(data: bytes) -> Stripped:
    """Gives the EXIF and XMP items of an AVIF or HEIC file a type that decoders skip.

    The container has properties of its own for the orientation, and those are the ones that count.
    """
    start = data.find(b"meta") - 4
    end = start + int.from_bytes(data[start : start + 4])
    if start < 0 or not _HEIF_METADATA.search(data, start, end):
        return Stripped(data)
    view = memoryview(data)
    items = _HEIF_METADATA.sub(rb"\1skip", data[start:end])
    return Stripped(b"".join([view[:start], items, view[end:]]))


def _orientation_in(info: dict[str, Any]) -> int:
    if not info:
        return 1
    holder = Image.Image()
    holder.info.update(info)
    return orientation_of(holder)
