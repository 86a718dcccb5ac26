"""Tiny models with seeded weights, and with the ports of the ready-made pipelines' real ones."""

import json
from pathlib import Path

import numpy as np

from support.pipelines import onnx_model

TOKENIZER = Path(__file__).parents[1] / "pipelines/format1/tokenizer.json"
_TOKENS = dict.fromkeys(["input_ids", "token_type_ids", "attention_mask"], ("int64", ["N", "T"]))


def files():
    """By pipeline, the files that deploy/pipelines/fetch.py would add."""
    labels = {"labels.json": json.dumps(["", *"abcdefg"]).encode()}
    tokenizer = {"tokenizer.json": TOKENIZER.read_bytes()}
    return {
        "classify": {"model.onnx": _classify()} | labels,
        "detect": {"model.onnx": _detect()},
        "embed": {"model.onnx": _embed()} | tokenizer,
        "layout": {"model.onnx": _layout()},
        "ocr": {"model.onnx": _ocr()} | labels,
        "rerank": {"model.onnx": _rerank()} | tokenizer,
    }


def _weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _image(height, width):
    return {"x": ("float32", ["N", 3, height, width])}


def _cells(name, height, width):
    """Nodes that give [N, cells, 3], each cell's mean colour. They read the constant `flat`."""
    window = {"kernel_shape": [height, width], "strides": [height, width], "ceil_mode": 1}
    return [
        ("AveragePool", ["x"], f"{name}_grid", window),
        ("Reshape", [f"{name}_grid", "flat"], f"{name}_flat", {}),
        ("Transpose", [f"{name}_flat"], name, {"perm": [0, 2, 1]}),
    ]


def _classify():
    nodes = [
        ("ReduceMean", ["x", "axes"], "mean", {"keepdims": 0}),
        ("MatMul", ["mean", "w"], "y", {}),
    ]
    return onnx_model(
        nodes, _image(224, 224), {"y": ("float32", ["N", 8])}, axes=[2, 3], w=_weights(3, 8)
    )


def _detect():
    nodes = [
        ("AveragePool", ["x"], "grid", {"kernel_shape": [16, 16], "strides": [16, 16]}),
        ("Conv", ["grid", "w"], "logits", {}),
        ("Sigmoid", ["logits"], "y", {}),
    ]
    outputs = {"y": ("float32", ["N", 85, 22, 22])}
    return onnx_model(nodes, _image(352, 352), outputs, w=_weights(85, 3, 1, 1))


def _layout():
    nodes, outputs = [], {}
    for level, stride in enumerate([8, 16, 32, 64]):
        scores, distances = (f"transpose_{2 * level + n}.tmp_0" for n in (0, 1))
        nodes += [
            *_cells(f"cells{level}", stride, stride),
            ("MatMul", [f"cells{level}", "classes"], f"logits{level}", {}),
            ("Sigmoid", [f"logits{level}"], scores, {}),
            ("MatMul", [f"cells{level}", "sides"], distances, {}),
        ]
        outputs[scores] = "float32", ["N", f"cells{level}", 10]
        outputs[distances] = "float32", ["N", f"cells{level}", 32]
    weights = {"classes": _weights(3, 10) / 2, "sides": _weights(3, 32)}
    return onnx_model(nodes, _image(800, 608), outputs, flat=[0, 3, -1], **weights)


def _ocr():
    nodes = [
        *_cells("cells", 48, 8),
        ("MatMul", ["cells", "w"], "logits", {}),
        ("Softmax", ["logits"], "y", {}),
    ]
    outputs = {"y": ("float32", ["N", "T", 8])}
    return onnx_model(nodes, _image(48, "W"), outputs, flat=[0, 3, -1], w=_weights(3, 8))


_VECTORS = [
    ("Add", ["input_ids", "token_type_ids"], "ids", {}),
    ("Gather", ["table", "ids"], "vectors", {}),
]


def _embed():
    outputs = {"vectors": ("float32", ["N", "T", 4])}
    return onnx_model(_VECTORS, _TOKENS, outputs, table=_weights(16, 4))


def _rerank():
    nodes = [
        *_VECTORS,
        ("Cast", ["attention_mask"], "mask", {"to": 1}),
        ("Mul", ["vectors", "mask"], "masked", {}),
        ("ReduceSum", ["masked", "axes"], "y", {}),
    ]
    return onnx_model(nodes, _TOKENS, {"y": ("float32", ["N", 1])}, table=_weights(16), axes=[1])
