"""The tensors that a release saves, and the calls that its pipelines answer."""

import io

import numpy as np
from PIL import Image

from lodserve import Client, Tensor
from support.server import Server

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]


def tensors():
    extremes = {t: np.array([np.iinfo(t).min, np.iinfo(t).max], t) for t in INTEGERS}
    fractions = {t: np.array([0.1, -0.0, np.nan, np.inf, -np.inf], t) for t in FLOATS}
    return {name: Tensor(data) for name, data in (extremes | fractions).items()} | {
        "bool": Tensor([[True], [False]]),
        "scalar": Tensor(np.float32(2.5)),
        "empty": Tensor(np.zeros((0, 6), np.float32), [[0, 0]]),
        "nested": Tensor(np.arange(10, dtype=np.float32).reshape(5, 2), [[0, 1, 3], [0, 2, 2, 5]]),
        "text": Tensor(np.array(["café", "", "zero\0"], object), [[0, 1, 3]]),
        "bytes": Tensor(np.array([b"\xff\0\0", b""], object)),
    }


def answers(pipelines):
    """What a server gives for one call to each pipeline in the folder."""
    with Server("--pipelines", pipelines) as server, Client(server.address) as client:
        return {
            name: {slot: plain(tensor) for slot, tensor in client.run(name, *call).items()}
            for name, call in _calls().items()
        }


def plain(tensor):
    lod = [level.tolist() for level in tensor.lod]
    data = tensor.data
    return {"dtype": str(data.dtype), "shape": [*data.shape], "lod": lod, "data": data.tolist()}


def _calls():
    pixels = (np.arange(24 * 32 * 3) ** 2 % 251).astype(np.uint8).reshape(24, 32, 3)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    image = {"Image": png.getvalue()}
    boxes = Tensor([[0.0, 0, 32, 12], [4, 12, 20, 24]], [[0, 2]])
    return {
        "classify": (image, {}),
        "detect": (image, {"keep_top_k": 3}),
        "embed": ({"Texts": ["a b", "café"]}, {}),
        "layout": (image, {"keep_top_k": 3}),
        "ocr": (image | {"Boxes": boxes}, {}),
        "rerank": ({"Queries": ["a"], "Passages": Tensor(["b", "café a b"], [[0, 2]])}, {}),
        "init_image": (image, {}),
        "init_raw": ({"x": np.ones((2, 3, 224, 224), np.float32)}, {}),
        "init_tokens": (
            dict.fromkeys(["input_ids", "token_type_ids", "attention_mask"], np.array([[0, 1, 1]])),
            {},
        ),
    }
