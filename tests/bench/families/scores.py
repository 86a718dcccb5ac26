import numpy as np

from bench import data, peers
from bench.row import Row
from lodserve_kernels import Tensor


def rows():
    ocr = tensor("ocr_logits", "Logits", 1, 59, 18710)
    classes = tensor("classify_logits", "Logits", 3, 1000)
    boxes = tensor("detect_picodet_layout", "BoxLogits", 1, 10105, 4, 8)
    masks = data.normal(1, 21, 256, 256), "seeded"

    for build in (log_softmax, arg_max):
        yield build("OCR logits 59x18710", *ocr)
        yield build("box logits 10105x4x8", *boxes)
        yield build("1x21x256x256, axis 1", *masks, axis=1)

    yield top_k("5 of class logits 3x1000", *classes, k=5)
    yield top_k("5 of OCR logits 59x18710", *ocr, k=5)
    yield top_k("300 of 672000", data.normal(1, 672_000), "seeded", k=300)
    yield top_k("4 of box logits 10105x4x8", *boxes, k=4)
    yield top_k("2 of 1x21x256x256, axis 1", *masks, k=2, axis=1)

    yield l2_normalize("embeddings 1269x384", *tensor("embed_tokens", "X", 1269, 384))
    yield l2_normalize("1x256x60x80, axis 1", data.normal(1, 256, 60, 80), "seeded", axis=1)

    lengths = data.rng().integers(1, 51, 4000)
    x = Tensor.from_lengths(data.normal(lengths.sum()), lengths)
    yield Row(
        "sequence_top_k",
        "5 of 4000 sequences of 1-50",
        {"X": x},
        {"k": 5},
        peers=[peers.numpy(numpy_sequence_top_k, x.data, lengths, 5)],
    )
    yield Row(
        "ctc_greedy_decode",
        "OCR logits 59x18710",
        {"X": ocr[0]},
        peers=[peers.numpy(numpy_ctc_greedy_decode, ocr[0][0])],
        data=ocr[1],
    )


def tensor(file, key, *shape):
    arrays, source = data.workload(file, otherwise=lambda: {key: data.normal(*shape)})
    return arrays[key], source


def log_softmax(work, x, source, axis=-1):
    others = [
        peers.numpy(numpy_log_softmax, x, axis),
        *peers.onnx("LogSoftmax", x, axis=axis),
    ]
    # On longer rows Paddle takes seconds a call.
    if x.shape[axis] < 1000:
        others.append(peers.paddle(lambda paddle, X: paddle._C_ops.log_softmax(X, axis)))
    # A float32 sum of thousands of terms is off by this much, and its logarithm is near 0.
    return Row(
        "log_softmax",
        work,
        {"X": x},
        {"axis": axis},
        peers=others,
        data=source,
        copy=True,
        atol=1e-4,
    )


def arg_max(work, x, source, axis=-1):
    others = [
        peers.numpy(np.argmax, x, axis),
        *peers.onnx("ArgMax", x, axis=axis, keepdims=0),
        peers.paddle(lambda paddle, X: paddle.argmax(X, axis)),
    ]
    return Row("arg_max", work, {"X": x}, {"axis": axis}, peers=others, data=source)


def top_k(work, x, source, k, axis=-1):
    # Only the values are compared, since peers order ties as they please.
    others = [
        peers.numpy(numpy_top_k, x, k, axis, tidy=values),
        *peers.onnx("TopK", x, peers.Constant(np.array([k])), outputs=2, axis=axis, tidy=values),
        peers.paddle(lambda paddle, X: paddle._C_ops.topk(X, k, axis, True, True), tidy=values),
    ]
    return Row("top_k_v2", work, {"X": x}, {"k": k, "axis": axis}, peers=others, data=source)


def l2_normalize(work, x, source, axis=-1):
    others = [
        peers.numpy(numpy_l2_normalize, x, axis),
        *peers.onnx("LpNormalization", x, axis=axis),
        peers.paddle(lambda paddle, X: paddle.nn.functional.normalize(X, axis=axis)),
    ]
    return Row("l2_normalize", work, {"X": x}, {"axis": axis}, peers=others, data=source, copy=True)


def values(out, _):
    return out


def numpy_log_softmax(x, axis):
    out = x - x.max(axis, keepdims=True)
    out -= np.log(np.exp(out).sum(axis, keepdims=True))
    return out


def numpy_top_k(x, k, axis):
    best = np.argpartition(x, -k, axis).take(np.arange(-k, 0), axis)
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(x, best, axis), axis), axis)
    return np.take_along_axis(x, best, axis), best


def numpy_l2_normalize(x, axis):
    rest = [other for other in range(x.ndim) if other != axis % x.ndim]
    squares = np.einsum(x, range(x.ndim), x, range(x.ndim), rest)
    return x * np.expand_dims(1 / np.maximum(np.sqrt(squares), 1e-12), axis)


def numpy_sequence_top_k(x, lengths, k):
    used = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(used.shape, np.inf, np.float32)
    padded[used] = -x
    best = padded.argsort(1)[:, :k]
    return -np.take_along_axis(padded, best, 1)[used[:, :k]], best[used[:, :k]]


def numpy_ctc_greedy_decode(x):
    best = x.argmax(1)
    kept = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
    powers = x[kept]
    powers -= x[kept, best[kept], None]
    chances = 1 / np.exp(powers, out=powers).sum(1, keepdims=True)
    return best[kept, None], chances, chances.mean(0)
