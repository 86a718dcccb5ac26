import numpy as np
import pytest

from lodserve_kernels import run
from lodserve_proto.errors import InvalidArgumentError
from support import heads
from support.memory import guarded
from support.nms import kept

SIZE = [48, 80]


def decode(x, boxes, style, **attrs):
    inputs = {"X": x} if boxes is None else {"X": x, "Boxes": boxes}
    inputs = {slot: guarded(np.float32(value)) for slot, value in inputs.items()}
    return run("decode_queries", inputs, {"style": style, "input_size": SIZE, **attrs})


@pytest.mark.parametrize("style", ["softmax", "sigmoid", "probabilities", "rows"])
def test_it_matches_the_reference(every_isa, style):
    rng = np.random.default_rng(0)
    for count, classes in [(0, 3), (1, 1), (5, 3), (9, 4), (17, 15), (20, 16), (7, 17), (40, 91)]:
        if style in ("softmax", "sigmoid"):
            x = np.float32(rng.normal(0, 2, (3, count, classes + (style == "softmax"))))
            boxes = rng.random((3, count, 4), np.float32)
        else:
            x, boxes = rng.random((3, count, 6 if style == "rows" else 4 + classes), "f"), None
        for threshold, keep in [(0.5, 300), (0.0, 4), (-1.0, -1), (1.0, -1), (0.5, 0)]:
            out = decode(x, boxes, style, score_threshold=threshold, keep_top_k=keep)
            assert len(out["Out"].sequences()) == 3
            for n, (rows, index) in enumerate(
                zip(out["Out"].sequences(), out["Index"].sequences(), strict=True)
            ):
                own, limit = None if boxes is None else boxes[n], None if keep < 0 else keep
                wanted, chosen = heads.queries(np.float64(x[n]), own, style, SIZE, threshold, limit)
                np.testing.assert_array_equal(index[:, 0], n * count + chosen)
                np.testing.assert_allclose(rows[:, :2], wanted[:, :2], atol=2e-6)
                np.testing.assert_allclose(rows[:, 2:], wanted[:, 2:], atol=2e-5)


def test_no_object_is_never_the_class(every_isa):
    out = decode([[[0, 1, 2]]], np.ones((1, 1, 4)), "softmax", score_threshold=0.2)
    assert kept(out) == [(1, pytest.approx(0.24473, abs=1e-5), 0)]


def test_large_logits_and_nan(every_isa):
    x, boxes = [[[1000, -np.inf, 0], [np.nan, 9, 0], [0, 9, np.nan]]], np.ones((1, 3, 4))
    assert kept(decode(x, boxes, "softmax")) == [(0, 1, 0)]
    assert [(row[0], row[2]) for row in kept(decode(x, boxes, "sigmoid"))] == [
        (0, 0),
        (1, 1),
        (1, 2),
    ]
    x = [[[0, 0, 1, 1, np.nan, 0.75, 0.75], [0, 0, 1, 1, np.nan, np.nan, np.nan]]]
    assert kept(decode(x, None, "probabilities")) == [(1, 0.75, 0)]


@pytest.mark.parametrize(
    ("width", "boxes", "style", "message"),
    [
        (3, None, "softmax", "Boxes is missing"),
        (1, (1, 2, 4), "softmax", "at least one class"),
        (3, (1, 3, 4), "sigmoid", r"must be \[1, 2, 4\]"),
        (6, (1, 2, 4), "probabilities", "has its boxes in X"),
        (84, None, "rows", r"needs \[N, M, 6\]"),
    ],
)
def test_errors(width, boxes, style, message):
    with pytest.raises(InvalidArgumentError, match=message):
        decode(np.zeros((1, 2, width)), boxes and np.zeros(boxes), style)
