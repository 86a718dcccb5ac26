"""Metadata that we ignore never makes a valid file fail, and the orientation survives it."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from lodserve_server.pipelines.image_decoding import EncodedImage
from support.images import RGB, encoded

XMP = b'<rdf:Description tiff:Orientation="6"/>'
BOMB = zlib.compress(bytes(5 << 20))


def decoded(data):
    return EncodedImage(data, "it").decode()[0]


def chunk(kind, body, crc_error=0):
    crc = zlib.crc32(kind + body) ^ crc_error
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc)


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


@pytest.mark.parametrize("position", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"zTXt", b"Comment\0\0" + BOMB),
        chunk(b"zTXt", b"Comment\0\7what"),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + BOMB),
        chunk(b"iCCP", b"profile\0\0" + BOMB),
        chunk(b"iCCP", b""),
        chunk(b"tEXt", b"Title\0A card", crc_error=1),
        chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hex"),
        chunk(b"eXIf", b"MM\0*\xff\xff\xff\xff"),
        *(chunk(kind, b"\1") for kind in (b"pHYs", b"gAMA", b"cHRM", b"acTL", b"tRNS")),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
def test_png(extra, position):
    data = encoded(RGB, "PNG")
    np.testing.assert_array_equal(decoded(data[:position] + extra + data[position:]), RGB)


@pytest.mark.parametrize(
    "extra",
    [
        segment(0xE0, b"JFIF"),
        segment(0xEE, b"Adobe"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xED, b"Photoshop 3.0\x008BIM\x03\xed"),
        segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff\xda\xff\xd9"),
        segment(0xFE, bytes(65000)) * 20,
        b"\xff\xe5\0\0",
    ],
    ids=lambda extra: extra[:2].hex(),
)
def test_jpeg(extra):
    data = encoded(RGB, "JPEG", orientation=6)
    wanted = np.rot90(decoded(encoded(RGB, "JPEG")), -1)
    np.testing.assert_array_equal(decoded(data[:2] + extra + data[2:]), wanted)


@pytest.mark.parametrize("kind", ["JPEG", "WebP", "AVIF"])
def test_a_damaged_exif_block(kind):
    exif = Image.Exif()
    exif[0x010F] = "A camera"
    data = encoded(RGB, kind, exif=exif)
    assert data.count(b"MM\0*") == 1
    np.testing.assert_array_equal(decoded(data.replace(b"MM\0*", b"what")), decoded(data))


def test_tiff():
    data = encoded(RGB, "TIFF", dpi=(72, 72), tiffinfo={0x8768: 1 << 30, 0x02BC: b"\xff"})
    # The EXIF directory then lies past the end, and the resolution is text in centimetres.
    for right, wrong in [
        (struct.pack("<HH", 0x8768, 4), struct.pack("<HH", 0x8769, 4)),
        (struct.pack("<HHI", 282, 5, 1), struct.pack("<HHI", 282, 2, 8)),
        (struct.pack("<HHIH", 296, 3, 1, 2), struct.pack("<HHIH", 296, 3, 1, 3)),
    ]:
        assert right in data
        data = data.replace(right, wrong)
    np.testing.assert_array_equal(decoded(data), RGB)


def test_an_orientation_in_xmp_counts():
    png, jpeg = encoded(RGB, "PNG"), encoded(RGB, "JPEG")
    text = chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)
    np.testing.assert_array_equal(decoded(png[:-12] + text + png[-12:]), np.rot90(RGB, -1))
    turned = encoded(RGB, "JPEG", xmp=XMP)
    np.testing.assert_array_equal(decoded(turned), np.rot90(decoded(jpeg), -1))
