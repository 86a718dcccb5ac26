"""A call like an earlier one skips planning, and must inherit nothing else."""

import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lodserve_kernels import Tensor, run
from lodserve_kernels.declaration import Operator
from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.plan_cache import MAX_BYTES, MAX_PLANS
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.attributes import as_attributes
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import as_tensors
from support.golden import assert_same
from support.planning import count_plans, declared_example

X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
NMS = {"score_threshold": 0.5, "nms_top_k": -1, "keep_top_k": -1, "background_label": -1}


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    return count_plans(monkeypatch)


def afresh(name, inputs, attrs=None):
    operator = Operator(OPERATORS[name].signature, OPERATORS[name].planner.__wrapped__)
    return operator.plan_afresh(as_tensors(inputs), as_attributes(attrs)).run_here()


def check(name, inputs, attrs=None):
    """Compares both ways into the cache with a fresh plan."""
    wanted = afresh(name, inputs, attrs)
    plan = OPERATORS[name].plan(as_tensors(inputs), as_attributes(attrs))
    for got in (plan.run_here(), run(name, inputs, attrs)):
        assert got.keys() == wanted.keys()
        for slot, want in wanted.items():
            assert_same(got[slot], want)


def learn(name, inputs, attrs=None):
    for _ in range(3):
        run(name, inputs, attrs)


def rolled(value, turn):
    if isinstance(value, list):
        return [rolled(item, turn) for item in value]
    return Tensor(np.roll(value.data, turn), value.lod)


# A plan whose work is a Python function is never kept.
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"text_lines", "turn_lines"}))
def test_every_operator_is_planned_twice_and_follows_its_values(name, planned):
    signature = OPERATORS[name].signature
    attrs = signature.example.attrs
    checked = declared_example(signature)
    for turn in range(4):
        inputs = {
            slot: rolled(checked[slot], 0 if signature.inputs[slot].steers_plan else turn)
            for slot in signature.example.inputs
        }
        check(name, inputs, attrs)
    assert planned == {name: 2}


def ragged(*lod):
    return {"X": Tensor(-X, lod)}


def pool(pad_value):
    return ragged([0, 0, 4]), {"pad_value": pad_value}


def window(start):
    return {"X": X, "Offsets": np.int64([start, 0])}, {"shape": [2, 2]}


def boxes(scores):
    return {"BBoxes": np.float32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), "Scores": np.float32([[scores]])}


@pytest.mark.parametrize(
    ("name", "earlier", "later"),
    [
        *[
            ("softmax", ({"X": X}, {"axis": 1}), ({"X": x}, {"axis": 1}))
            for x in (-X, X.T, X[:2], X.view(np.int32), X.astype(">f4"), Tensor(X, [[0, 4]]))
        ],
        ("softmax", ({"X": X}, {"axis": 1}), ({"X": X}, {"axis": 0})),
        ("softmax", ({"X": np.float64(X)},), ({"X": np.float64(-X)},)),
        *[
            ("sequence_pool", (ragged([0, 1, 4]),), (ragged(*lod),))
            for lod in ([[0, 3, 4]], [[0, 1, 1, 4]], [[0, 2], [0, 1, 4]])
        ],
        ("sequence_pool", pool(np.float32(1)), pool(np.float32(1).view(np.int32))),
        ("crop", window(0), window(1)),
        ("matrix_nms", (boxes([0.9, 0.8]), NMS), (boxes([0.1, 0.7]), NMS)),
        (
            "box_coder",
            ({"PriorBox": X, "TargetBox": X},),
            ({"PriorBox": X + 1, "TargetBox": X + 2},),
        ),
        (
            "sequence_concat",
            ({"X": [Tensor(X, [[0, 4]])] * 2},),
            ({"X": [Tensor(X + 1, [[0, 4]]), Tensor(X + 2, [[0, 4]])]},),
        ),
        (
            "sequence_reverse",
            ({"X": Tensor(["a", "b"], [[0, 2]])},),
            ({"X": Tensor(["c", "d"], [[0, 2]])},),
        ),
    ],
)
def test_a_call_inherits_nothing_from_an_earlier_one(name, earlier, later):
    learn(name, *earlier)
    check(name, *later)


def test_the_sign_of_a_zero_is_not_inherited():
    learn("sequence_pool", *pool(0.0))
    assert np.signbit(run("sequence_pool", *pool(-0.0))["Out"].data[0]).all()


def test_a_later_write_to_a_steering_input_does_not_reach_the_plan():
    signature = OPERATORS["yolo_box"].signature
    attrs = signature.example.attrs
    checked = declared_example(signature)
    x, sizes = checked["X"].data, checked["ImgSize"].data
    learn("yolo_box", {"X": x, "ImgSize": (written := sizes.copy())}, attrs)
    written *= 3
    check("yolo_box", {"X": x, "ImgSize": sizes}, attrs)


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ({"X": X}, {"axis": True}),
        ({"X": X}, {"axis": 1.0}),
        ({"X": X}, {"axis": [1]}),
        ({"X": X}, {"axis": "1"}),
        ({"X": X}, {"axis": 2**64 + 1}),
        ({"X": X}, []),
        (None, None),
        ({"X": X, "Y": X}, {"axis": 1}),
        ({"X": X, "Y": []}, {"axis": 1}),
        ({"X": [Tensor(X)] * 2}, {"axis": 1}),
        ([("X", X)], {"axis": 1}),
    ],
)
def test_a_bad_call_is_still_refused(inputs, attrs):
    learn("softmax", {"X": X}, {"axis": 1})
    learn("softmax", {"X": X})
    for _ in range(3):
        with pytest.raises(InvalidArgumentError):
            run("softmax", inputs, attrs)


@pytest.mark.parametrize("limit", ["max_rank", "max_output_size", "max_work"])
def test_a_call_is_held_to_its_own_limits(limit):
    learn("softmax", {"X": X})
    with pytest.raises(TooLargeError):
        OPERATORS["softmax"].plan({"X": Tensor(X)}, {}, Limits(**{limit: 1}))


def test_a_metered_kernel_gets_its_own_work_limit():
    inputs = as_tensors(boxes([0.9, 0.8]))
    for most in (1000, 1000, 1000, 2000, 2000, 2000, 1000):
        assert OPERATORS["matrix_nms"].plan(inputs, NMS, Limits(max_work=most)).args[-1] == most


def with_a_view(x):
    return Plan({"Out": Output(x.shape)}, "sigmoid", (x.reshape(-1), x.size))


def with_a_closure(x):
    outputs = {"Out": Output(x.shape)}
    return Plan(outputs, "sigmoid", (x, x.size), lambda out: {"Out": Tensor(out * x)})


@pytest.mark.parametrize("plan_for", [with_a_view, with_a_closure])
def test_a_plan_that_holds_an_input_is_not_kept(plan_for):
    operator = Operator(OPERATORS["sigmoid"].signature, lambda X: plan_for(X.data))
    for turn in range(4):
        got = operator.plan({"X": Tensor(X + turn)}, {}).run_here()
        assert_same(got["Out"], plan_for(X + turn).run_here()["Out"])


def test_no_part_of_a_request_is_kept_alive(planned):
    for _ in range(3):
        x, y = Tensor(X.copy(), [[0, 4]]), Tensor(X.copy(), [[0, 4]])
        run("sequence_concat", {"X": [x, y]})
        run("sequence_pad", {"X": x, "PadValue": (pad := np.float32([1]))})
        parts = [*map(weakref.ref, (x.data, x.lod[0], y.data, y.lod[0], pad))]
        del x, y, pad
        assert [part() for part in parts] == [None] * 5
    assert planned == {"sequence_concat": 2, "sequence_pad": 2}


def test_a_result_cannot_change_the_lod_of_later_ones():
    inputs = {"Image": [Tensor(np.zeros((8, 8, 3), np.uint8))], "Boxes": np.float32([[0, 0, 4, 4]])}
    learn("crop_boxes", inputs, {"height": 4})
    for level in run("crop_boxes", inputs, {"height": 4})["Out"].lod:
        with pytest.raises(ValueError, match="read-only"):
            level[0] = 1


def test_shapes_that_never_repeat_evict_none_that_do(planned):
    cameras = [{"X": X[:rows]} for rows in (1, 2, 3)]
    for inputs in cameras * 2:
        run("softmax", inputs)
    for size in range(3 * MAX_PLANS):
        run("softmax", {"X": np.zeros(size + 1, np.float32)})
    planned.clear()
    for inputs in cameras:
        run("softmax", inputs)
    assert not planned


@pytest.mark.parametrize("sequences", [1, 1000, 10_000])
def test_memory_is_bounded(sequences):
    def fill(count):
        for rows in range(count):
            lod = [[0] * sequences + [rows]]
            learn("sequence_softmax", {"X": Tensor(np.zeros(rows, np.float32), lod)})

    fill(1)
    tracemalloc.start()
    try:
        fill(4 * MAX_PLANS if sequences == 1 else 48)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1.5 * MAX_BYTES  # The plans' own objects come on top of what is counted.


def test_new_shapes_reuse_only_equal_attributes():
    for rows, axis in enumerate([0, 1, 0, 1], 1):
        check("softmax", {"X": X[:rows]}, {"axis": axis})
    with pytest.raises(InvalidArgumentError, match="must be of type int"):
        run("softmax", {"X": X[:, :2].copy()}, {"axis": True})


def test_a_lod_that_is_too_large_for_a_key_is_followed():
    for first in (1, 1, 1, 2):
        check("sequence_pool", ragged([0, *[first] * 5000, 4]))


def test_threads_share_the_cache_while_it_evicts():
    def call(seed):
        for size in np.random.default_rng(seed).integers(1, 2 * MAX_PLANS, 300):
            for _ in range(3):
                out = run("softmax", {"X": np.full(size, seed, np.float32)})["Out"].data
                assert out.shape == (size,)
                assert out[-1] == pytest.approx(1 / size)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(call, range(4)))
    finally:
        sys.setswitchinterval(interval)
