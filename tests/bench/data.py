"""Inputs: real model outputs from LODSERVE_TEST_DATA where it is set, else seeded stand-ins."""

import io
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bench.gaps import Unavailable

FOLDER = os.environ.get("LODSERVE_TEST_DATA")
# Downloads that every checkout can share, as in .ci/common.sh.
CACHE = Path(
    os.environ.get("LODSERVE_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lodserve")
).resolve()
FULL_HD = (1920, 1080)


def rng():
    return np.random.default_rng(0)


def normal(*shape, scale=3.0):
    return rng().standard_normal(shape, np.float32) * np.float32(scale)


def workload(file, *, otherwise):
    """The arrays of a workload by key, or `otherwise()`; and a word that says which."""
    if not FOLDER:
        return otherwise(), "seeded"
    with np.load(Path(FOLDER) / f"{file}.npz", allow_pickle=False) as arrays:
        return dict(arrays), "real"


def need(*modules):
    if missing := [module for module in modules if not find_spec(module)]:
        raise Unavailable(f"it needs the Python modules {', '.join(missing)}")


def workloads():
    """The folder with the photos and the detector."""
    if not FOLDER:
        raise Unavailable("it needs LODSERVE_TEST_DATA")
    need("onnxruntime", "PIL")
    return Path(FOLDER).resolve()


def jpeg(photo="coffee.jpg", size=None):
    """A photo's file, or that of a copy enlarged to this width and height."""
    path = workloads() / photo
    if not size:
        return path.read_bytes()
    from PIL import Image

    with Image.open(path) as image:
        image.resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def frame():
    """The RGB pixels of the 1080p JPEG."""
    file = io.BytesIO(jpeg(size=FULL_HD))
    from PIL import Image

    return np.array(Image.open(file))
