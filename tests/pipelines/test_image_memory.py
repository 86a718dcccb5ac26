"""Decoding reserves its real peak before it allocates, and starts no threads."""

import json
import os
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from lodserve import TooLargeError
from lodserve_server.pipelines.image_decoding import EncodedImage
from lodserve_server.pipelines.memory import Reservation
from support import decoding_peaks
from support.images import HEIC, RGB, RGBA, encoded


class Capped(Reservation):
    def resize(self, size, what):
        if size > 1 << 26:
            raise TooLargeError(what)
        super().resize(size, what)


def large_files():
    rgba = np.asarray(Image.fromarray(RGBA).resize((1600, 1200)))
    rgb, deep = rgba[..., :3], rgba * np.uint16(257)
    one_strip = [cv2.IMWRITE_TIFF_COMPRESSION, 32773, cv2.IMWRITE_TIFF_ROWSPERSTRIP, 1200]
    return {
        "baseline.jpg": encoded(rgb, "JPEG"),
        "turned.jpg": encoded(rgb, "JPEG", orientation=6),
        "progressive.jpg": encoded(rgb, "JPEG", progressive=True),
        "cmyk.jpg": encoded(rgb, "JPEG", "CMYK", progressive=True),
        "alpha.png": encoded(rgba, "PNG", orientation=8, compress_level=0),
        "16-bit.png": encoded(deep[..., 0], "PNG", compress_level=1),
        "lossy.webp": encoded(rgb, "WebP", method=0),
        "lossless.webp": encoded(rgba, "WebP", lossless=True, method=0, quality=0),
        "plain.avif": encoded(rgb, "AVIF", speed=10),
        "alpha.avif": encoded(rgba, "AVIF", speed=10, subsampling="4:4:4"),
        "16-bit.tiff": cv2.imencode(".tiff", deep, one_strip)[1].tobytes(),
        "jpeg.tiff": encoded(rgb, "TIFF", compression="jpeg", strip_size=1 << 30),
        "alpha.gif": encoded(rgb[..., 0], "GIF", transparency=3),
        "plain.bmp": encoded(rgb, "BMP"),
    }


def test_the_reservation_covers_the_measured_peak(tmp_path):
    for name, data in large_files().items():
        (tmp_path / name).write_bytes(data)
    paths = [*tmp_path.iterdir(), *HEIC.glob("*-bit*.heic")]
    output = subprocess.check_output([sys.executable, decoding_peaks.__file__, *paths])
    rows = list(map(json.loads, output.splitlines()))
    assert {row["file"] for row in rows} == {path.name for path in paths}
    for row in rows:
        assert row["measured"] <= row["reserved"] <= 3 * row["measured"] + (4 << 20), row
        assert row["kept"] <= row["held"] <= row["kept"] + row["file_size"], row


@pytest.mark.parametrize("kind", ["WebP", "GIF"])
def test_a_small_file_of_a_huge_image_is_refused_before_it_is_opened(kind):
    """Pillow would allocate as it opens these files, or refuse this size in its own words."""
    side = 16000
    if kind == "WebP":
        data = bytearray(encoded(RGB, kind))
        struct.pack_into("<HH", data, 26, side, side)
    else:
        data = bytearray(encoded(RGB[..., 0], kind, disposal=2))
        data = data.replace(struct.pack("<HH", 64, 48), struct.pack("<HH", side, side))
    image = EncodedImage(bytes(data), "Image[2]", Capped())
    with pytest.raises(TooLargeError, match=rf"decoding Image\[2\], a 16000x16000 {kind} image"):
        image.decode()


def test_the_avif_decoder_starts_no_threads(monkeypatch):
    data, counts = encoded(RGB, "AVIF"), []
    before = len(os.listdir("/proc/self/task"))  # noqa: PTH208
    # This runs after the decoding, while the decoder is still alive.
    monkeypatch.setattr(
        "lodserve_server.pipelines.image_readers._Avif.load_prepare",
        lambda image: (
            counts.append(len(os.listdir("/proc/self/task"))),  # noqa: PTH208
            setattr(image, "im", Image.new(image.mode, image.size).im),
        ),
    )
    EncodedImage(data, "it").decode()
    assert len(counts) == 1
    assert counts[0] <= before
