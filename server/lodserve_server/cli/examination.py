"""Loads and runs one pipeline for `check` and `init`, and reports what it saw."""

import os
import statistics
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import Any

from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_proto.tensor import Tensor
from lodserve_server.calls.resources import resources_for
from lodserve_server.cli.call_arguments import read_attrs
from lodserve_server.cli.samples import Samples
from lodserve_server.machine.core_plan import plan_cores
from lodserve_server.machine.defaults import default_settings
from lodserve_server.pipelines.dry_run import example_arguments
from lodserve_server.pipelines.folder import PipelineFolder
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.proving import load_and_prove
from lodserve_server.pipelines.step import Run
from lodserve_server.transports.describe import describe

_WARM_RUNS, _WARM_SECONDS = 5, 1.0


class Examination:
    """Uses a server's default settings. Any failure is in the report."""

    def __init__(self, path: Path) -> None:
        self._folder = PipelineFolder(path)
        self._resources = resources_for(default_settings(), plan_cores("auto"))
        self._steps: dict[str, dict[str, Any]] = {}
        self._seconds: list[dict[str, float]] = []  # By step, for each sample.
        self._fed: set[str] = set()  # The steps that have seen rows.
        self.used_words: set[str] = set()
        self.report: dict[str, Any] = {
            "name": path.name,
            "error": None,
            "seconds": None,
            "steps": [],
            "version": None,
            "memory": None,
            "samples": [],
            "steps_without_rows": [],
            "warnings": [],
            "notes": [],
        }

    def run(self, samples: Samples, *, among_others: bool = False) -> dict[str, Any]:
        report = self.report
        try:
            with redirect_stdout(sys.stderr):  # A Python step may print.
                pipeline = self._load()
                self._run_samples(pipeline, samples, among_others=among_others)
        except Exception as error:
            report["error"] = self._explained(error, f"{self._folder.path.name}/{FILE_NAME}: ")
        report["steps"] = list(self._steps.values())
        self._folder.scan()
        report["warnings"] += self._folder.warnings
        if self._seconds:
            for name, step in self._steps.items():
                step["seconds"] = statistics.median(each[name] for each in self._seconds)
            report["seconds"] = sum(step["seconds"] for step in report["steps"])
            report["steps_without_rows"] = [name for name in self._steps if name not in self._fed]
        return report

    def _load(self) -> Pipeline:
        pipeline, _ = self._folder.load_first(
            lambda: load_and_prove(self._folder.path, self._resources, observe=self._show)
        )
        self.report["version"] = pipeline.version
        self.report["memory"] = {
            "resident_bytes": pipeline.footprint.resident_bytes,
            "working_bytes": pipeline.footprint.working_bytes,
        }
        self.report["warnings"] += pipeline.findings.warnings
        self.report["notes"] += pipeline.findings.notes
        return pipeline

    def _run_samples(self, pipeline: Pipeline, samples: Samples, *, among_others: bool) -> None:
        signature, target = pipeline.signature, describe("pipeline", pipeline.signature)
        if among_others:
            samples = samples.only_for(target)
        self.used_words = {*samples.words, *samples.lods, *samples.attrs}
        calls = samples.calls(target)
        if not calls:
            attrs = read_attrs(target, samples.attrs)
            self._measure(pipeline, example_arguments(pipeline, attrs), _WARM_SECONDS)
        for sample in calls:
            seen: dict[str, Any] = {"input": sample.title, "error": None, "seconds": None}
            self.report["samples"].append(seen)
            seen["outputs"] = {}
            try:
                inputs, attrs = sample.read(target)
                self._resources.limits.check_inputs(signature, inputs)
                arguments = signature.check(inputs, attrs)
                outputs = self._measure(pipeline, arguments, _WARM_SECONDS / len(calls))
            except LodserveError as error:
                seen["error"] = self._explained(error)
                first = f"{signature.name}: {sample.title}: {seen['error']}"
                self.report["error"] = self.report["error"] or first
            else:
                seen["seconds"] = sum(self._seconds[-1].values())
                seen["outputs"] = {name: _facts(tensor) for name, tensor in outputs.items()}

    def _measure(
        self, pipeline: Pipeline, arguments: dict[str, Any], seconds: float
    ) -> dict[str, Tensor]:
        """Shows each step's outputs from the first call that gives it rows, and times it."""
        empty = {name for name in pipeline.signature.inputs if _is_empty(arguments[name])}

        def observe(name: str, outputs: Mapping[str, Tensor | list[Tensor]]) -> None:
            empty.update(f"{name}.{slot}" for slot, value in outputs.items() if _is_empty(value))
            if name not in self._fed:
                self._show(name, outputs)
            reads = pipeline.steps[name].reads.values()
            if not any(empty.issuperset([r] if isinstance(r, str) else r) for r in reads):
                self._fed.add(name)

        give_up, runs = perf_counter() + seconds, [Run(arguments)]
        outputs = pipeline.run(runs[0], observe)
        while len(runs) < _WARM_RUNS and perf_counter() < give_up:
            runs.append(Run(arguments))
            pipeline.run(runs[-1])
        self._seconds.append({n: min(r.step_seconds[n] for r in runs) for n in pipeline.steps})
        return outputs

    def _show(self, name: str, outputs: Mapping[str, Tensor | list[Tensor]]) -> None:
        facts = {slot: _facts(value) for slot, value in outputs.items()}
        self._steps[name] = {"name": name, "seconds": None, "outputs": facts}

    def _explained(self, error: Exception, place: str = "") -> str:
        """Adds where in the pipeline's own Python the error was raised, if it was."""
        text, cause, folder = str(error), error.__cause__, self._folder.path
        if isinstance(error, InternalError):  # There is no log to refer to.
            text = f"{place}{text.partition(';')[0]}: {type(cause).__name__}: {cause}"
        elif not isinstance(error, LodserveError):
            text = f"{place}{type(error).__name__}: {error}"
        frames = traceback.walk_tb((cause or error).__traceback__)
        own = [
            f" ({os.path.relpath(frame.f_code.co_filename, folder)}, line {line})"
            for frame, line in frames
            if Path(frame.f_code.co_filename).is_relative_to(folder)
        ]
        return text + (own[-1] if own else "")


def _is_empty(value: Tensor | list[Tensor] | None) -> bool:
    return not (value.data.size if isinstance(value, Tensor) else value)


def _facts(value: Tensor | list[Tensor]) -> Any:
    if isinstance(value, list):
        return [_facts(tensor) for tensor in value]
    shape = list(value.data.shape)
    return {"dtype": dtype_name(value.data), "shape": shape, "lod_levels": len(value.lod)}
