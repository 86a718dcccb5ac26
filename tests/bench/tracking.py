"""Our tracker beside two published ByteTrack packages, each with its own defaults.

The sequences are MOTChallenge's, as the motmetrics package ships them. Exits with 1 if our IDF1 or
MOTA is over a point below both packages' on a sequence.
"""

import sys
import time
from pathlib import Path

import motmetrics
import numpy as np
import supervision
import trackers

from bench.tables import print_table
from lodserve_kernels.tracker import Tracker, TrackerSettings

DATA = Path(motmetrics.__file__).with_name("data")
ROUNDS = 7


def read_frames(path):
    """Each frame's rows of (id, x1, y1, x2, y2)."""
    table = np.loadtxt(path, delimiter=",")
    table[:, 4:6] += table[:, 2:4]
    return [table[table[:, 0] == frame, 1:6] for frame in range(1, int(table[:, 0].max()) + 1)]


def as_rows(boxes, scores):
    return np.column_stack([np.zeros(len(boxes)), scores, boxes]).astype(np.float32)


def noisy(truth, seed):
    """The stored boxes have no scores, so these have scores, misses, jitter and false finds."""
    rng = np.random.default_rng(seed)
    for frame in truth:
        boxes = frame[rng.random(len(frame)) > 0.1, 1:]
        boxes = boxes + rng.normal(0, 0.04, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        false = np.tile(rng.uniform(0, 400, (rng.poisson(0.5), 2)), 2) + np.array([0, 0, 70, 170])
        scores = [*rng.beta(4, 1.5, len(boxes)), *rng.beta(1.5, 4, len(false))]
        yield as_rows(np.vstack([boxes, false]), scores)


def ours(frames):
    tracker = Tracker(TrackerSettings())
    started = time.thread_time()
    ids = [tracker.update(rows) for rows in frames]
    seconds = time.thread_time() - started
    return seconds, [(each, rows[:, 2:]) for each, rows in zip(ids, frames, strict=True)]


def peer(make_update):
    def run(frames):
        update = make_update()
        inputs = [supervision.Detections(rows[:, 2:], confidence=rows[:, 1]) for rows in frames]
        started = time.thread_time()
        results = [update(each) for each in inputs]
        return time.thread_time() - started, [(each.tracker_id, each.xyxy) for each in results]

    return run


SIDES = {
    "lodserve": ours,
    f"supervision {supervision.__version__}": peer(
        lambda: supervision.ByteTrack().update_with_detections
    ),
    "trackers": peer(lambda: trackers.ByteTrackTracker().update),
}


def accuracy(truth, tracked):
    """IDF1 and MOTA in points, where boxes match from an IoU of 0.5."""
    events = motmetrics.MOTAccumulator(auto_id=True)
    for frame, (ids, boxes) in zip(truth, tracked, strict=True):
        distances = 1 - supervision.box_iou_batch(frame[:, 1:], boxes[ids >= 0].astype(float))
        events.update(frame[:, 0], ids[ids >= 0], np.where(distances <= 0.5, distances, np.nan))
    found = motmetrics.metrics.create().compute(events, ["idf1", "mota"], return_dataframe=False)
    return 100 * np.array([found["idf1"], found["mota"]])


def compare(name, truth, videos):
    """Returns the table's lines, and whether ours is accurate enough."""
    points = {
        side: np.mean([accuracy(truth, run(frames)[1]) for frames in videos], 0)
        for side, run in SIDES.items()
    }
    seconds = np.min([[run(videos[0])[0] for run in SIDES.values()] for _ in range(ROUNDS)], 0)
    lines = [
        [
            name,
            side,
            *(f"{each:.1f}" for each in (*points[side], 1e6 * spent / len(truth))),
            f"{spent / seconds[0]:.0f}x",
        ]
        for side, spent in zip(SIDES, seconds, strict=True)
    ]
    own = points.pop("lodserve")
    return lines, any((own >= other - 1).all() for other in points.values())


def main():
    lines, passed = [], True
    for name in ("TUD-Campus", "TUD-Stadtmitte"):
        truth = read_frames(DATA / name / "gt.txt")
        stored = [as_rows(f[:, 1:], np.ones(len(f))) for f in read_frames(DATA / name / "test.txt")]
        made = [list(noisy(truth, seed)) for seed in range(5)]
        for title, videos in ((name, [stored]), (f"{name}, noisy", made)):
            more, is_accurate = compare(title, truth, videos)
            lines, passed = lines + more, passed and is_accurate
    print_table(["sequence", "tracker", "IDF1", "MOTA", "µs a frame", "time"], lines)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
