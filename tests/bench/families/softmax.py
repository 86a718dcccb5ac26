import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import Tensor


def rows():
    ocr, source = data.workload(
        "ocr_logits", otherwise=lambda: {"Logits": data.normal(1, 59, 18710)}
    )
    yield softmax("OCR logits 59x18710", ocr["Logits"], source=source)
    yield softmax("12x128x128", data.normal(12, 128, 128))
    layout, source = data.workload(
        "detect_picodet_layout", otherwise=lambda: {"BoxLogits": data.normal(1, 10105, 4, 8)}
    )
    yield softmax("box logits 10105x4x8", layout["BoxLogits"], source=source)
    yield softmax("1x21x256x256, axis 1", data.normal(1, 21, 256, 256), axis=1)

    lengths = data.rng().integers(1, 51, 4000)
    x = Tensor.from_lengths(data.normal(lengths.sum(), 1), lengths)
    yield Row(
        "sequence_softmax",
        "4000 sequences of 1-50",
        {"X": x},
        peers=[
            peers.numpy(numpy_sequence_softmax, x.data.ravel(), x.lod[0][:-1], lengths),
            peers.paddle(lambda paddle, X: paddle._legacy_C_ops.sequence_softmax(X)),
        ],
        copy=True,
    )


def softmax(work, x, axis=-1, source="seeded"):
    return Row(
        "softmax",
        work,
        {"X": x},
        {"axis": axis},
        peers=[
            peers.numpy(numpy_softmax, x, axis),
            *peers.onnx("Softmax", x, axis=axis),
            peers.paddle(lambda paddle, X: paddle._C_ops.softmax(X, axis)),
        ],
        data=source,
        copy=True,
    )


def numpy_softmax(x, axis):
    out = x - x.max(axis, keepdims=True)
    np.exp(out, out=out)
    out *= 1 / out.sum(axis, keepdims=True)
    return out


def numpy_sequence_softmax(x, starts, lengths):
    out = x - np.maximum.reduceat(x, starts).repeat(lengths)
    np.exp(out, out=out)
    out *= (1 / np.add.reduceat(out, starts)).repeat(lengths)
    return out[:, None]
