"""One version of a pipeline, loaded as a server would, in a child process."""

import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from time import perf_counter, process_time
from typing import Any, cast

from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor
from lodserve_server.cli.samples import Samples
from lodserve_server.cli.tuning.results import Result, read_result
from lodserve_server.machine.allocator import avoid_huge_pages, settled_bytes
from lodserve_server.machine.kernel_files import read_text
from lodserve_server.pipelines.feeders import RowFeeder
from lodserve_server.pipelines.metered_model import MeteredModel
from lodserve_server.pipelines.proving import load_and_prove
from lodserve_server.pipelines.scope import Resources
from lodserve_server.pipelines.step import Run
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.steps.operator import OperatorStep
from lodserve_server.pipelines.table import inside
from lodserve_server.transports.describe import describe

_MOST_SAMPLES = 200
_MOST_FEED_BYTES = 256 << 20
# With these, prepare_image gives exactly its `size`, whatever the image.
_EXACT_FITS = ("stretch", "letterbox", "letterbox_top_left", "center_crop", "pad")
# No other attribute of prepare_image may be left to the request.
_SHAPELESS_ATTRS = {"mean", "std", "scale", "swap_rb", "pad_value", "sampling", "short_side"}


@dataclass(frozen=True)
class Shapes:
    declared: dict[str, list[int]]
    certain: dict[str, list[int]]  # These hold for every valid request, with -1 for any size.
    outputs: list[str]


class Trial:
    def __init__(self, folder: Path, text: str, resources: Resources) -> None:
        avoid_huge_pages()
        if resources.pin:
            with suppress(OSError):
                os.sched_setaffinity(0, resources.fast_cpus)
        self._resources, self._bytes_before = resources, settled_bytes()
        self._pipeline = load_and_prove(folder, resources, text=text)

    def save_samples(self, samples: Samples, folder: Path) -> tuple[list[Path], int]:
        """Returns a file for each distinct sample that will be used, and how many were given."""
        signature = self._pipeline.signature
        target = describe("pipeline", signature)
        calls, files = samples.calls(target), dict[Path, None]()
        count = min(len(calls), _MOST_SAMPLES)
        for sample in (calls[n * len(calls) // count] for n in range(count)):
            with inside(sample.title):
                inputs, attrs = sample.read(target)
                self._resources.limits.check_inputs(signature, inputs)
                signature.check(inputs, attrs)
            content = pickle.dumps((inputs, attrs))
            path = folder / f"{sha256(content).hexdigest()}.sample"
            path.write_bytes(pickle.dumps(sample.title) + content)
            files[path] = None
        return list(files), len(calls)

    def _read(self, sample: Path) -> tuple[str, dict[str, Any]]:
        with sample.open("rb") as file:
            return pickle.load(file), self._pipeline.signature.check(*pickle.load(file))

    def result(self, sample: Path) -> Result:
        title, arguments = self._read(sample)
        with inside(title):
            return read_result(self._pipeline, arguments)

    def seconds(self, samples: Sequence[Path]) -> list[float]:
        """The time of a call on each sample, less any that it spent waiting for a busy core."""
        times, cores = [], len(os.sched_getaffinity(0))
        for _, arguments in map(self._read, samples):
            waited, used, started = _waiting_time(), process_time(), perf_counter()
            self._pipeline.run(Run(arguments))
            passed, used = perf_counter() - started, process_time() - used
            # The thread may also have waited for the runtime's own threads, whose work counts.
            times.append(max(passed - (_waiting_time() - waited), min(used / cores, passed)))
        return times

    def resident_bytes(self) -> int:
        return max(settled_bytes() - self._bytes_before, 0)

    def warnings(self) -> list[str]:
        return self._pipeline.findings.warnings

    def shapes(self, name: str, sample: Path) -> Shapes:
        """Sizes come from the model and the pipeline's file, never from samples that are alike."""
        step, seen = self._model_step(name), dict[str, Any]()
        self._pipeline.run(
            Run(self._read(sample)[1]),
            lambda made_by, outputs: seen.update({f"{made_by}.{s}": outputs[s] for s in outputs}),
        )
        feeder, outputs = step.feeder, [slot.name for slot in step.outputs]
        declared = {port.name: list(port.shape) for port in feeder.ports.values()}
        certain = {port: list(shape) for port, shape in declared.items()}
        if not isinstance(feeder, RowFeeder):
            return Shapes(declared, certain, outputs)
        for port, key in step.reads.items():
            if self._has_constant_size(key) and isinstance(value := seen[key], Tensor):
                certain[port] = [*(declared[port][:1] or [-1]), *value.data.shape[1:]]
        # With a second input, the rows of each might not be one for each item.
        if len(certain) == 1 and not (feeder.untested or feeder.fixed_batch or feeder.mixes_items):
            for shape in certain.values():
                if shape and -1 not in shape[1:]:
                    shape[0] = 1
        return Shapes(declared, certain, outputs)

    def _has_constant_size(self, key: str) -> bool:
        name, _, slot = key.partition(".")
        step = self._pipeline.steps.get(name)
        return (
            isinstance(step, OperatorStep)
            and (step.operator.signature.name, slot) == ("prepare_image", "Out")
            and step.attrs.fixed.get("fit", "stretch") in _EXACT_FITS
            and not step.attrs.fixed.get("multiple_of")
            and _SHAPELESS_ATTRS.issuperset(step.attrs.variable)
        )

    def save_feeds(self, name: str, samples: Sequence[Path], path: Path) -> int:
        """Saves what the step gives its model for these samples, and returns the number of runs."""
        feeder = self._model_step(name).feeder
        recorder = _Recorder(model := feeder.model)
        feeder.model = cast(MeteredModel, recorder)
        try:
            self.seconds(samples)
        finally:
            feeder.model = model
        path.write_bytes(pickle.dumps(recorder.feeds))
        return len(recorder.feeds)

    def _model_step(self, name: str) -> ModelStep:
        step = self._pipeline.steps[name]
        assert isinstance(step, ModelStep)
        return step


class _Recorder:
    """Stands in for a model, and keeps what it is fed."""

    def __init__(self, model: MeteredModel) -> None:
        self._model, self._bytes = model, 0
        self.feeds: list[dict[str, Array]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def run(self, feeds: Mapping[str, Array], run: Run, items: int = 1) -> list[Array]:
        if self._bytes < _MOST_FEED_BYTES:
            self._bytes += sum(array.nbytes for array in feeds.values())
            self.feeds.append({name: array.copy() for name, array in feeds.items()})
        return self._model.run(feeds, run, items)


def _waiting_time() -> float:
    """How long this thread has been ready to run without a core, or 0 if the kernel hides it."""
    fields = read_text(Path("/proc/thread-self/schedstat")).split()
    return int(fields[1]) / 1e9 if fields[1:] else 0.0
