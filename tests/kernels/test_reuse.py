import numpy as np
import pytest

import lodserve_kernels
from lodserve_kernels import Tensor, run
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.attributes import as_attributes
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import as_tensors
from support.golden import assert_same

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def unlearned(name, inputs, attrs):
    return OPERATORS[name].plan(as_tensors(inputs), as_attributes(attrs)).run_here()


@pytest.fixture
def learned():
    for _ in range(16):
        run("softmax", {"X": X}, {"axis": 1})
    assert lodserve_kernels._last_calls["softmax"].run({"X": X}, {"axis": 1})


@pytest.mark.usefixtures("learned")
@pytest.mark.parametrize(
    ("x", "axis"),
    [(-X, 1), (X, 0), (X.T, 1), (X[:2], 1), (X.view(np.int32), 1), (Tensor(X, [[0, 4]]), 1)],
)
def test_a_call_inherits_nothing_from_an_earlier_one(x, axis):
    call = ("softmax", {"X": x}, {"axis": axis})
    assert_same(run(*call)["Out"], unlearned(*call)["Out"])


@pytest.mark.usefixtures("learned")
@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [({"X": X}, {"axis": True}), ({"X": X}, {"axis": 1.0}), ({"X": X, "Y": X}, {"axis": 1})],
)
def test_a_bad_call_is_still_refused(inputs, attrs):
    with pytest.raises(InvalidArgumentError):
        run("softmax", inputs, attrs)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_follows_its_values_through_repeated_calls(name):
    signature = OPERATORS[name].signature
    attrs = signature.example.attrs
    checked = signature.check(as_tensors(signature.example.inputs), attrs)
    for turn in range(18):
        inputs = {slot: checked[slot] for slot in signature.example.inputs}
        for slot, value in inputs.items():
            if isinstance(value, Tensor) and not signature.inputs[slot].steers_plan:
                data = np.roll(value.data, turn).copy()
                inputs[slot] = Tensor(data, value.lod) if value.lod else data
        for slot, want in unlearned(name, inputs, attrs).items():
            assert_same(run(name, inputs, attrs)[slot], want)


@pytest.mark.parametrize(
    "lod", [[[0, 1, 4]], [[0, 3, 4]], [[0, 1, 1, 4]], [[0, 2], [0, 1, 4]]], ids=str
)
def test_a_call_follows_its_own_lod(lod):
    attrs = {"pooltype": "SUM"}
    for _ in range(16):
        run("sequence_pool", {"X": Tensor(X, [[0, 1, 4]])}, attrs)
    inputs = {"X": Tensor(-X, lod)}
    reused = lodserve_kernels._last_calls["sequence_pool"].run(inputs, attrs)
    assert bool(reused) == (lod == [[0, 1, 4]])
    call = ("sequence_pool", inputs, attrs)
    assert_same(run(*call)["Out"], unlearned(*call)["Out"])
    with pytest.raises(InvalidArgumentError, match="has no LoD"):
        run("sequence_pool", {"X": X}, attrs)


def test_a_reused_call_cuts_its_outputs_to_its_own_results():
    attrs = {"score_threshold": 0.5, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]])
    for _ in range(16):
        run("matrix_nms", {"BBoxes": boxes, "Scores": np.float32([[[0.9, 0.8]]])}, attrs)
    inputs = {"BBoxes": boxes, "Scores": np.float32([[[0.1, 0.7]]])}
    reused = lodserve_kernels._last_calls["matrix_nms"].run(inputs, attrs)
    for slot, want in unlearned("matrix_nms", inputs, attrs).items():
        assert_same(reused[slot], want)
