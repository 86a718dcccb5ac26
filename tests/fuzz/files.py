"""Saved tensors, encoded images and pipeline.toml."""

import io
import json
import os
import tomllib
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from fuzz.edits import WORDS, as_toml, damaged, edited_document
from fuzz.reader import Reader
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.errors import LodserveError
from lodserve_proto.tensor import Tensor, as_tensors
from lodserve_server.cli import tensor_files
from lodserve_server.pipelines import declarations, loading
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.image_decoding import EncodedImage
from lodserve_server.pipelines.image_formats import images_in
from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
from lodserve_server.pipelines.scope import Resources, Scope
from lodserve_server.pipelines.step import Run
from support.any_request import LIMITS, contents
from support.images import HEIC

FOLDER = Path(os.environ["TMPDIR"])
RESOURCES = Resources((0,), False, LIMITS, 1 << 16)
declarations._MOST_EXAMPLE_ITEMS = 1 << 12  # A larger example is only slower.
# A made-up pipeline must run no code, and read nothing outside its folder.
for _kind in ("model", "python", "tokenizer"):
    del loading._STEP_KINDS[_kind]
_file = Scope.file
Scope.file = lambda scope, name: _file(scope, name.replace("/", "_").replace("\\", "_"))

TENSORS = [
    {"X": Tensor(np.array([[0.5, np.nan], [np.inf, 2]], np.float32), [[0, 1], [0, 2]])},
    {"X": Tensor(["a", "é\0"]), "Y": Tensor([b"\xff\0", b""], [[0, 2]])},
    {"X": Tensor(np.array(3, np.uint8)), "Y": Tensor([True])},
]
DOCUMENTS = [*map(tensor_files.json_document, TENSORS), [[1, 2], [3, 4]], [["a"], ["b", "c"]]]
DOCUMENTS += [{"data": [1, 2], "dtype": "int8", "shape": [2, 1], "lod": [[0, 2]]}]
NPY_TYPES = [*NUMERIC, ">f4", ">i8", "c8", "g", "M8[s]", "S2", "U2", ">U1", "V3", "i4,f4"]

PHOTOS = """
format = 1
inputs.Image = { type = "image", background = [0, 9, 255] }
steps.prepare = { op = "prepare_image", Image = "Image", size = [4, 6] }
outputs.Out = "prepare"
"""
SCORES = """
format = 1
threads = "throughput"
batching = { max_size = 4, max_wait_ms = 2 }
inputs.X = { type = "float32", shape = [-1, 3], lod_levels = 1, example = [[1, 2, 3]] }
attrs.k = { default = 1, type = "int", minimum = 1, choices = [1, 2] }
steps.best = { op = "top_k", X = "X", k = "$k" }
steps.names = { labels = "labels.txt", input = "best.Indices", column = 0, join = true }
outputs = { Out = "best.Out", Names = { from = "names", doc = "Labels." } }
"""
TEXTS = """
format = 1
inputs.X = { type = "bytes", example = ["a"], example_lod = [[0, 1]] }
steps.both = { op = "sequence_concat", X = ["X", "X"] }
outputs.Out = "both"
"""
PIPELINES = [PHOTOS, SCORES, TEXTS]
(FOLDER / "labels.txt").write_text("a\nb\nc\n")

IMAGE_KINDS = [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
IMAGE_KINDS += [("PNG", mode) for mode in ("RGB", "RGBA", "P", "1", "LA", "I;16")]
IMAGE_KINDS += [("WEBP", "RGB"), ("WEBP", "RGBA"), ("BMP", "RGB"), ("BMP", "P")]
IMAGE_KINDS += [("AVIF", "RGB"), ("AVIF", "RGBA"), ("GIF", "P"), ("GIF", "L")]
IMAGE_KINDS += [("TIFF", mode) for mode in ("RGB", "RGBA", "P", "1", "CMYK", "I;16", "F")]
TIFF_COMPRESSIONS = ["raw", "tiff_lzw", "packbits", "tiff_adobe_deflate"]
HEIC_FILE = (HEIC / "turned.heic").read_bytes()


def _written(name, content):
    (FOLDER / name).unlink(missing_ok=True)  # Truncating a file can wait for the disk.
    (FOLDER / name).write_bytes(content)
    return FOLDER / name


def read_tensors(suffix, content, _):
    """What was read must survive being written as JSON."""
    for name, tensor in tensor_files.load_all(_written(f"tensors{suffix}", content)).items():
        if 0 < tensor.data.size < 1000:
            text = json.dumps(tensor_files.json_document({name: tensor}), allow_nan=False)
            try:
                again = tensor_files.load_all(_written("again.json", text.encode()))[name]
            except LodserveError as error:
                raise AssertionError(f"cannot read back {text}") from error
            assert contents(again)[:2] == contents(tensor)[:2]
            assert again.data.dtype == tensor.data.dtype
            np.testing.assert_array_equal(again.data, tensor.data)


def build_document(documents, dump, rng):
    document = rng.choice(documents)
    for _ in rng.edits():
        document = edited_document(document, rng)
    return dump(document).encode()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def build_array(rng):
    dtype = np.dtype(rng.choice(NPY_TYPES))
    shape = [rng.randrange(4) for _ in range(rng.randrange(3))]
    values = rng.randbytes(4).ljust(9 * dtype.itemsize, b"\0")
    return np.ndarray(shape, dtype, values, order=rng.choice("CF"))


def npz(arrays, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for key, array in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), npy(array), compression)
    return file.getvalue()


def saved_arrays(tensors):
    tensor_files.save(FOLDER / "sample.npz", tensors)
    with np.load(FOLDER / "sample.npz") as file:
        return dict(file)


def build_npz(rng):
    arrays = rng.choice(ARCHIVES).copy()
    for _ in rng.edits()[1:]:
        arrays[rng.choice([*arrays, *WORDS[:10]])] = build_array(rng)
    return damaged(npz(arrays), rng)


def encoded(kind, size, orientation, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new(kind[1], size, 1).save(file, kind[0], exif=exif, **options)
    return file.getvalue()


def build_image(rng):
    kind, size = rng.choice(IMAGE_KINDS), (rng.randint(1, 64), rng.randint(1, 64))
    options = {"progressive": rng.randrange(2), "speed": 10}
    orientation = rng.randrange(10)
    if kind[0] == "TIFF" and 1 <= orientation <= 8:  # libtiff writes no other.
        options["compression"] = rng.choice(TIFF_COMPRESSIONS)
    content = encoded(kind, size, orientation, **options)
    return damaged(content if rng.randrange(20) else HEIC_FILE, rng)


def read_image(content, _):
    arguments = PHOTO_PIPELINE.signature.check(as_tensors({"Image": content}), {})
    assert PHOTO_PIPELINE.run(Run(arguments))["Out"].data.shape == (1, 3, 4, 6)
    pixels, size = EncodedImage(content, "Image").decode()
    assert (pixels.shape, pixels.dtype) == ((*size, 3), np.uint8)
    row = np.frombuffer(content, np.uint8)[None]
    assert [bytes(file) for file in images_in([Tensor(row)])] == [content]


def read_pipeline(content, _):
    pipeline = load_pipeline(_written(FILE_NAME, content).parent, RESOURCES)
    dry_run(pipeline)
    return pipeline


ARCHIVES = list(map(saved_arrays, TENSORS))
PHOTO_PIPELINE = read_pipeline(PHOTOS.encode(), None)
READERS = [
    Reader(
        ".json",
        [json.dumps(document).encode() for document in DOCUMENTS],
        partial(build_document, DOCUMENTS, json.dumps),
        partial(read_tensors, ".json"),
    ),
    Reader(
        ".npy",
        [npy(np.ones((2, 1), dtype)) for dtype in ("f4", ">i8", "U2")],
        lambda rng: damaged(npy(build_array(rng)), rng),
        partial(read_tensors, ".npy"),
    ),
    Reader(
        ".npz",
        [*map(npz, ARCHIVES), npz(ARCHIVES[0], zipfile.ZIP_DEFLATED)],
        build_npz,
        partial(read_tensors, ".npz"),
    ),
    Reader(
        "image",
        [*(encoded(kind, (16, 9), 6) for kind in IMAGE_KINDS), HEIC_FILE],
        build_image,
        read_image,
    ),
    Reader(
        FILE_NAME,
        [text.encode() for text in PIPELINES],
        partial(build_document, list(map(tomllib.loads, PIPELINES)), as_toml),
        read_pipeline,
    ),
]
