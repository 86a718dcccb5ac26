"""Small made-up images, and their files."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

HEIC = Path(__file__).parents[1] / "pipelines/heic"

Y, X = np.mgrid[:48, :64]
RGB = np.dstack([X * 4, Y * 5, 255 - X - Y]).astype(np.uint8)
GREY = RGB[..., :1].repeat(3, axis=2)
RGBA = np.dstack([RGB, (X * 4).astype(np.uint8)])


def encoded(pixels, kind, mode=None, orientation=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    (image.convert(mode, dither=Image.Dither.NONE) if mode else image).save(file, kind, **options)
    return file.getvalue()


def blended(pixels, background=255):
    alpha = RGBA[..., 3:] / 255
    return np.rint(pixels * alpha + np.multiply(background, 1 - alpha))
