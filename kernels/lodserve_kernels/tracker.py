"""Gives the detections of a video stable ids, by the ByteTrack method. See ops/track.cpp."""

from dataclasses import dataclass

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.limits import UNLIMITED
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError

# With MAX_TRACKS, this bounds a frame's work and its matrix of overlaps.
MAX_DETECTIONS = 2048
MAX_TRACKS = 2048
_MAX_FRAMES = 1_000_000
_WORDS_PER_TRACK = 12  # Of 8 bytes, as in track.cpp.


@dataclass(frozen=True)
class TrackerSettings:
    high_threshold: float = 0.25  # A detection from this score on may match any track.
    low_threshold: float = 0.1  # A weaker one from this score on may only continue a visible track.
    new_threshold: float = 0.35  # An unmatched detection needs this score to start a track.
    match_iou: float = 0.2  # A detection must overlap a track's predicted box by more than this.
    max_lost_frames: int = 30
    max_tracks: int = 1024
    same_class: bool = False  # Otherwise a track only prefers detections of its last class.

    def __post_init__(self) -> None:
        thresholds = ("high_threshold", "low_threshold", "new_threshold", "match_iou")
        ranges = dict.fromkeys(thresholds, (0, 1))
        ranges |= {"max_lost_frames": (0, _MAX_FRAMES), "max_tracks": (1, MAX_TRACKS)}
        for name, (least, most) in ranges.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise InvalidArgumentError(f"{name} = {value}, but must be from {least} to {most}")


class Tracker:
    """The tracks of one video. An update replaces its array, so `copy.copy` makes a snapshot."""

    def __init__(self, settings: TrackerSettings, next_id: int = 1) -> None:
        self.next_id = next_id
        self._max_tracks = settings.max_tracks
        self._settings = (
            *map(float, (settings.high_threshold, settings.low_threshold, settings.new_threshold)),
            float(settings.match_iou),
            settings.max_lost_frames,
            settings.same_class,
            UNLIMITED,
        )
        self._tracks = np.empty((0, _WORDS_PER_TRACK), np.int64)
        self._is_first = True

    @property
    def nbytes(self) -> int:
        return self._tracks.nbytes

    def update(self, rows: Array, frames: int = 1) -> Array:
        """Returns an id for each of the `[K, 6]` rows, or -1 if it has no confirmed track.

        `frames` have passed since the last update, counting this one and any that were dropped.
        """
        if rows.ndim != 2 or rows.shape[1] != 6:
            raise InvalidArgumentError(
                f"the detections have shape {list(rows.shape)}, but must be [K, 6]: "
                "class, score, x1, y1, x2, y2"
            )
        count, known = len(rows), len(self._tracks)
        if count > MAX_DETECTIONS:
            raise TooLargeError(
                f"a frame has {count} detections, past the limit of {MAX_DETECTIONS}"
            )
        capacity = min(known + count, self._max_tracks)
        ids, totals = np.empty(count, np.int64), np.empty(2, np.int64)
        kept = np.empty((capacity, _WORDS_PER_TRACK), np.int64)
        data = self._tracks, known, np.ascontiguousarray(rows, np.float32), count, capacity
        timing = self.next_id, min(max(frames, 1), _MAX_FRAMES), self._is_first
        isa.call_kernel("track", (ids, kept, totals, *data, *timing, *self._settings))
        size, self.next_id = totals.tolist()
        self._tracks, self._is_first = kept[:size].copy(), False
        return ids
