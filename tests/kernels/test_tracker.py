import copy
import itertools

import numpy as np
import pytest

from lodserve_kernels.tracker import MAX_DETECTIONS, Tracker, TrackerSettings
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from support.memory import guarded

pytestmark = pytest.mark.usefixtures("every_isa")


def box(x, y=0, score=0.9, label=0, side=40):
    return [label, score, x, y, x + side, y + side]


def ids_of(frames, gap=1, **settings):
    tracker = Tracker(TrackerSettings(**settings))
    rows = (guarded(np.array(frame, np.float32).reshape(-1, 6)) for frame in frames)
    return [tracker.update(each, gap).tolist() for each in rows]


def iou(a, b):
    shared = np.prod(np.maximum(np.minimum(a[4:], b[4:]) - np.maximum(a[2:4], b[2:4]), 0))
    return shared / (np.prod(a[4:] - a[2:4]) + np.prod(b[4:] - b[2:4]) - shared)


def test_an_object_is_confirmed_in_its_second_frame_unless_the_video_starts_with_it():
    both = [box(200), box(0)]
    assert ids_of([[box(0)], both, both]) == [[1], [-1, 1], [2, 1]]


def test_a_box_of_a_single_frame_uses_no_id():
    assert ids_of([[], [box(0)], [], [box(0)], [box(0)]]) == [[], [-1], [], [-1], [1]]


def test_objects_that_cross_keep_their_ids():
    frames = [[box(6 * t), box(180 - 6 * t, 5)] for t in range(31)]
    assert ids_of(frames) == [[1, 2]] * 31


def test_a_weak_detection_continues_a_visible_track_and_no_other():
    weak = [box(0, score=0.15), box(200, score=0.15)]
    frames = [[box(0)], weak, weak, [box(0, score=0.05)], weak, [box(0)]]
    assert ids_of(frames) == [[1], [1, -1], [1, -1], [-1], [-1, -1], [1]]


@pytest.mark.parametrize(("hidden", "found"), [(10, 1), (11, -1)])
def test_a_hidden_object_is_found_where_it_has_moved_to_until_it_expires(hidden, found):
    frames = [[box(5 * t)] for t in range(15)] + [[]] * hidden + [[box(5 * (15 + hidden))]]
    assert ids_of(frames, max_lost_frames=10)[-1] == [found]


@pytest.mark.parametrize(("told", "found"), [(12, 1), (1, -1)])
def test_dropped_frames_move_the_prediction(told, found):
    tracker = Tracker(TrackerSettings())
    for t in range(20):
        tracker.update(np.float32([box(5 * t)]))
    assert tracker.update(np.float32([box(5 * 31)]), told).tolist() == [found]


def test_a_slow_box_still_confirms_and_follows_objects():
    assert ids_of([[], *([box(28 * t)] for t in range(6))], gap=7)[2:] == [[1]] * 5
    assert ids_of([[box(0)]] * 3, gap=10**12) == [[1]] * 3


def test_a_class_is_preferred_or_required():
    pair = [box(0, label=1), box(0, label=2)]
    assert ids_of([pair, pair[::-1]]) == [[1, 2], [2, 1]]
    assert ids_of([pair[:1], pair[1:]]) == [[1], [1]]
    assert ids_of([pair[:1], pair[1:]], same_class=True) == [[1], [-1]]


@pytest.mark.parametrize("seed", range(12))
def test_the_matching_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    old, new = (
        np.float32([box(*rng.uniform(0, 45, 2)) for _ in range(rng.integers(2, 6))]) for _ in "ab"
    )
    overlaps = np.array([[iou(a.astype(float), b) for b in new] for a in old])
    gains = np.zeros((5, 5))
    gains[: len(old), : len(new)] = np.where(overlaps > 0.2, overlaps - 0.2 + 0.1, 0)
    best = max(gains[range(5), order].sum() for order in itertools.permutations(range(5)))
    ids = ids_of([old, new])[1]
    assert sum(gains[id - 1, row] for row, id in enumerate(ids) if id > 0) == pytest.approx(best)


def test_a_crowd_in_any_order_keeps_its_ids():
    rng = np.random.default_rng(0)
    places = np.array([(30 * (n % 15), 30 * (n // 15)) for n in range(150)])
    orders = [np.arange(150), *(rng.permutation(150) for _ in range(5))]
    frames = [[box(*place) for place in places[order] + 3 * t] for t, order in enumerate(orders)]
    assert ids_of(frames) == [(order + 1).tolist() for order in orders]


def test_odd_rows_harm_no_other_track():
    odd = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, 1e-30, 0, -5, 60]
    rng = np.random.default_rng(0)
    frames = [[box(1000, 1000, 1, side=1), *rng.choice(odd, (200, 6))] for _ in range(8)]
    found = ids_of(frames)
    assert len({ids[0] for ids in found}) == 1
    assert all(len(set(ids) - {-1}) == len(ids) - ids.count(-1) for ids in found)
    assert ids_of([[box(0, side=0), box(np.nan), box(0, score=np.nan)]]) == [[-1, -1, -1]]


def test_tracks_are_bounded_and_a_copy_is_independent():
    tracker = Tracker(TrackerSettings(max_tracks=2), next_id=7)
    before = copy.copy(tracker)
    rows = np.float32([box(0, score=0.5), box(100), box(200, score=0.7)])
    assert tracker.update(rows).tolist() == [-1, 7, 8]
    assert (tracker.nbytes, before.nbytes) == (192, 0)
    assert before.update(rows[:1]).tolist() == [7]


def test_bad_settings_and_rows_are_named():
    with pytest.raises(InvalidArgumentError, match=r"match_iou = 1\.5, but must be from 0 to 1"):
        TrackerSettings(match_iou=1.5)
    with pytest.raises(InvalidArgumentError, match=r"shape \[1, 4\], but must be \[K, 6\]"):
        Tracker(TrackerSettings()).update(np.zeros((1, 4)))
    with pytest.raises(TooLargeError, match="past the limit"):
        Tracker(TrackerSettings()).update(np.zeros((MAX_DETECTIONS + 1, 6)))
