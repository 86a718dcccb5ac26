"""A step that gives each detection the id of its track."""

import copy
import dataclasses
from itertools import pairwise

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.signature import Slot
from lodserve_kernels.tracker import Tracker, TrackerSettings
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.state import StepState
from lodserve_server.pipelines.step import Run, single
from lodserve_server.pipelines.table import Table

_DETECTIONS = Slot("track", "", rank=(2, 2), lod_levels=(0, 1), shape=(-1, 6))


@dataclasses.dataclass
class _Tracks:
    settings: TrackerSettings
    tracker: Tracker
    frames: int = 0


class TrackStep:
    keeps_state = True

    def __init__(self, table: Table, scope: Scope) -> None:
        defaults = dataclasses.asdict(TrackerSettings())
        table.allow(["track", *defaults])
        self.reads = {"track": scope.key(table.values["track"], "track")}
        self._settings = TrackerSettings(**{k: table.get(k, v) for k, v in defaults.items()})
        self.outputs = [
            Slot("Out", "Each row's track id, or -1 until its track is confirmed.", ("int64",)),
            Slot("Frame", "Each image's number since its state began, from 0.", ("int64",)),
        ]

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        return self.advance(StepState(), inputs, run)

    def advance(self, state: StepState, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        detections = single({"track": _DETECTIONS.check(inputs["track"])}, "track")
        rows = detections.data
        bounds = detections.lod[0].tolist() if detections.lod else [0, len(rows)]
        tracks = self._tracks(state.value)
        passed = 1 + state.missed if state.value else 1
        # A call that fails at a later image must not leave its earlier ones applied.
        tracker = copy.copy(tracks.tracker) if len(bounds) > 2 else tracks.tracker
        ids = np.empty(len(rows), np.int64)
        for image, (begin, end) in enumerate(pairwise(bounds)):
            stop_if_cancelled()
            ids[begin:end] = tracker.update(rows[begin:end], 1 if image else passed)
        first = tracks.frames + passed - 1
        tracks.tracker, tracks.frames = tracker, first + len(bounds) - 1
        state.value = tracks
        numbers = np.arange(first, tracks.frames, dtype=np.int64)
        return {"Out": trusted_tensor(ids, detections.lod), "Frame": trusted_tensor(numbers)}

    def _tracks(self, old: _Tracks | None) -> _Tracks:
        if old is None:
            return _Tracks(self._settings, Tracker(self._settings))
        if old.settings == self._settings:
            return old
        # A reload has changed the settings. The tracks begin again, but no id is given twice.
        return _Tracks(self._settings, Tracker(self._settings, old.tracker.next_id), old.frames)
