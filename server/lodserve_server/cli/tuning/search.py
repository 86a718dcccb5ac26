"""Tries the candidates of one model step after another, and keeps each winner."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.samples import Samples
from lodserve_server.cli.tuning import choice
from lodserve_server.cli.tuning.agreement import Judge
from lodserve_server.cli.tuning.candidates import (
    Candidate,
    Runtime,
    candidates_for,
    default_setting,
    read_runtime,
)
from lodserve_server.cli.tuning.child import Child, ChildError
from lodserve_server.cli.tuning.conversions import DYNAMIC, STATIC, convert, suitable
from lodserve_server.cli.tuning.results import Result
from lodserve_server.cli.tuning.step_keys import NEUTRAL, Keys, model_steps
from lodserve_server.cli.tuning.trial import Shapes, Trial
from lodserve_server.cli.tuning.tuned_folder import TunedFolder, with_setting
from lodserve_server.pipelines.loading import FILE_NAME, read_document
from lodserve_server.pipelines.scope import Resources
from lodserve_server.pipelines.table import inside
from lodserve_server.runtimes.registry import BUILT_IN, default_runtime, plug_ins

_ENOUGH_SAMPLES = 10
_MOST_CALIBRATION = 50
_MOST_TIMED, _ROUND_SECONDS = 8, 0.2
_FIRST_ROUNDS, _FINAL_ROUNDS = 3, 12


@dataclass
class StepSearch:
    name: str
    candidates: list[Candidate]  # The default is first.
    current: Candidate
    winner: Candidate
    shapes: Shapes
    feeds: Path
    converted: dict[str, list[Path] | str] = field(default_factory=dict)  # Files, or an error.


class Search:
    def __init__(
        self, folder: TunedFolder, resources: Resources, scratch: Path, seconds: float
    ) -> None:
        self._folder, self._resources = folder, resources
        self._scratch, self._seconds = scratch, seconds
        self._settings: dict[str, Keys] = {}  # The winners so far, and defaults for later steps.
        self._timed: list[Path] = []
        self._lacking: dict[tuple[str, str | None], str] = {}  # Precisions that a runtime refused.
        self.reference: dict[Path, Result] = {}  # For the samples that judge.
        self.calibration: list[Path] = []
        self.steps: list[StepSearch] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def prepare(self, samples: Samples, least: float | None) -> None:
        """Runs the reference, and lists the candidates."""
        folder = self._folder
        with inside(f"{folder.path.name}/{FILE_NAME}"):
            read_document(folder.text)
            try:
                current = model_steps(folder.text)
                models = [keys["model"].lower() for keys in current.values()]
            except (TypeError, AttributeError):
                raise InvalidArgumentError("a step is malformed; see `lodserve check`") from None
        if not models:
            raise InvalidArgumentError(f"{folder.path.name} has no model step, so nothing to tune")
        untuned, runtimes = model_steps(folder.untuned()[0]), self._runtimes()
        for name, keys in untuned.items():
            original = folder.original_model(keys["model"])
            given = keys if original == keys["model"] else {"model": original}
            self._settings[name] = default_setting(given, runtimes)
        try:
            with self._trial({}) as reference:
                self._split(reference, samples, least)
                for name in current:
                    own = {"current setting": current[name], "your own setting": untuned[name]}
                    self.steps.append(self._list(name, reference, runtimes, own))
        except ChildError as error:
            raise InvalidArgumentError(f"the pipeline fails in float32: {error}") from None

    def _runtimes(self) -> dict[str, Runtime]:
        runtimes = {name: read_runtime(name) for name in BUILT_IN}
        for name in plug_ins():
            try:
                with self._child() as child:  # Importing a plug-in may crash.
                    runtimes[name] = child.run(read_runtime, name)
            except ChildError as error:
                self.warnings.append(f"{name} was not tried: {error}")
        return runtimes

    def _split(self, reference: Child, samples: Samples, least: float | None) -> None:
        """Sets every other sample aside for calibration."""
        files, given = reference.call(Trial.save_samples, samples, self._scratch)
        if len(files) < given:
            self._note(f"{len(files)} distinct samples of the {given} were used")
        results = {file: reference.call(Trial.result, file) for file in files}
        self._judge = Judge(list(results.values()), least)
        telling = [file for file in files if self._judge.finds_something(results[file])]
        if not telling:
            raise InvalidArgumentError(
                "the pipeline finds nothing in these samples, so they cannot show whether a "
                "candidate is correct; give samples of what it should find"
            )
        files = [*telling, *(file for file in files if file not in telling)]
        self.calibration = files[1::2][:_MOST_CALIBRATION]
        self.reference = {file: results[file] for file in files if file not in self.calibration}
        judging = [file for file in telling if file in self.reference]
        if empty := len(files) - len(telling):
            self.warnings.append(
                f"the pipeline finds nothing in {empty} of the {len(files)} samples, which "
                "therefore prove nothing"
            )
        if len(judging) < _ENOUGH_SAMPLES:
            self.warnings.append(
                f"too few samples to judge agreement well: it rests on {len(judging)}; give at "
                f"least {2 * _ENOUGH_SAMPLES} real ones"
            )
        for name in self._judge.skipped:
            self._note(f"the output {name} is not compared")
        spread = judging[:: max(len(judging) // _MOST_TIMED, 1)][:_MOST_TIMED]
        each = mean(reference.call(Trial.seconds, spread))
        self._timed = spread[: max(int(_ROUND_SECONDS / each), 1)]

    def _list(
        self, name: str, reference: Child, runtimes: dict[str, Runtime], own: dict[str, Keys]
    ) -> StepSearch:
        default, feeds = self._settings[name], self._scratch / f"{name}.feeds"
        conversions = self._conversions(self._model(name))
        if {STATIC, DYNAMIC}.intersection(conversions) and not self.calibration:
            self.warnings.append("int8 was not tried: it needs more than one sample")
            conversions = [each for each in conversions if each not in (STATIC, DYNAMIC)]
        if STATIC in conversions:
            reference.call(Trial.save_feeds, name, self.calibration, feeds)
        shapes = reference.call(Trial.shapes, name, self._timed[0])
        found = [Candidate(f"{default['runtime']} float32", default)]
        for each in candidates_for(default, runtimes, conversions, shapes, self._note):
            if each.conversion or each.keys != default:
                found.append(each)
        known = []
        for title, given in own.items():
            keys = {"runtime": default_runtime(Path(given["model"]))}
            keys |= {key: value for key, value in given.items() if value != NEUTRAL.get(key)}
            if not (same := [c for c in found if c.keys == keys and not c.conversion]):
                found.append(Candidate(title, keys))
            known.append((same or found[-1:])[0])
        return StepSearch(name, found, known[0], found[0], shapes, feeds)

    def _conversions(self, model: Path) -> list[str]:
        if model.suffix.lower() != ".onnx":
            return []
        try:
            with self._child() as child:
                return list(child.run(suitable, model))
        except ChildError as error:
            self.warnings.append(f"{model.name} cannot be converted: {error}")
            return []

    def run(self, show: Callable[[float, str], None]) -> None:
        """`show` gets the share that is done, and what runs now."""
        total, done = sum(len(step.candidates) + 1 for step in self.steps), 0
        for step in self.steps:
            for candidate in step.candidates:
                show(done / total, f"{step.name}: {candidate.title}")
                self._try(step, candidate)
                done += 1
            show(done / total, f"{step.name}: timing the fastest again")
            self._choose(step)
            self._settings[step.name] = _runnable(step.winner)
            done += 1

    def _try(self, step: StepSearch, candidate: Candidate) -> None:
        mode = candidate.keys["runtime"], candidate.keys.get("precision")
        if mode in self._lacking:
            candidate.error = self._lacking[mode]
            return
        try:
            if candidate.conversion:
                candidate.files = self._converted(step, candidate.conversion)
            with self._trial({step.name: _runnable(candidate)}) as child:
                results = [child.call(Trial.result, file) for file in self.reference]
                rounds = [child.call(Trial.seconds, self._timed) for _ in range(_FIRST_ROUNDS)]
                candidate.resident_bytes = child.call(Trial.resident_bytes)
                candidate.warnings = child.call(Trial.warnings)
        except ChildError as error:
            reason = str(error).removeprefix(f"{self._folder.path.name}/{FILE_NAME}: ")
            candidate.error = reason.removeprefix(f"step {step.name}: ")
            if candidate.error.startswith("precision = "):
                self._lacking[mode] = candidate.error
            return
        candidate.seconds = mean(map(min, zip(*rounds, strict=True)))
        candidate.agreements = self._judge.compare(list(self.reference.values()), results)

    def _converted(self, step: StepSearch, kind: str) -> list[Path]:
        if kind not in step.converted:
            source, folder = self._model(step.name), Path(mkdtemp(dir=self._scratch))
            try:
                with self._child() as child:
                    arguments = kind, source, folder, step.feeds, step.shapes.certain
                    step.converted[kind] = child.run(convert, *arguments)
            except ChildError as error:
                step.converted[kind] = f"converting: {error}"
        if isinstance(made := step.converted[kind], str):
            raise ChildError(made)
        return made

    def _choose(self, step: StepSearch) -> None:
        default = step.candidates[0]
        while True:
            if default.error:
                raise InvalidArgumentError(f"the pipeline fails in float32: {default.error}")
            incumbents = [step.current] * (step.current is not default and step.current.passes)
            incumbents.append(default)
            finalists = choice.finalists(step.candidates, incumbents)
            if len(finalists) == 1 or self._time_in_turns(step, finalists):
                break
        step.winner = choice.winner(finalists, incumbents) if finalists[1:] else default
        if not default.passes:
            self.warnings.append(
                f"step {step.name}: float32 does not agree with itself, so the pipeline's results "
                "vary between runs"
            )
        elif not step.current.passes:
            why = step.current.error or "it does not agree with float32"
            self.warnings.append(f"step {step.name}: the current setting fails: {why}")
        self.warnings += [each for each in step.winner.warnings if each not in default.warnings]

    def _time_in_turns(self, step: StepSearch, finalists: list[Candidate]) -> bool:
        """Whatever else the box does then slows all alike. Returns False if a finalist failed."""
        with ExitStack() as stack:
            children = {}
            try:
                for each in finalists:
                    children[each] = stack.enter_context(self._trial({step.name: _runnable(each)}))
                    children[each].call(Trial.seconds, self._timed)
                    each.rounds = []
                for number in range(_FINAL_ROUNDS):
                    for each in finalists[:: -1 if number % 2 else 1]:
                        # The first call brings the weights back into the caches.
                        times = children[each].call(Trial.seconds, [self._timed[-1], *self._timed])
                        each.rounds.append(mean(times[1:]))
            except ChildError as error:
                each.error = str(error)
                return False
        for each in finalists:
            each.seconds = choice.paired_seconds(each, step.candidates[0])
        return True

    def _model(self, step: str) -> Path:
        name: str = self._settings[step]["model"]
        return self._folder.path / name.replace("\\", "/")

    def _child(self) -> Child:
        return Child(self._scratch, self._seconds)

    @contextmanager
    def _trial(self, changes: dict[str, Keys]) -> Iterator[Child]:
        text = self._folder.text
        for name, keys in (self._settings | changes).items():
            text = with_setting(text, name, keys)
        with self._child() as child:
            child.create(Trial, self._folder.path, text, self._resources)
            yield child

    def _note(self, fact: str) -> None:
        if fact not in self.notes:
            self.notes.append(fact)


def _runnable(candidate: Candidate) -> Keys:
    return candidate.keys | ({"model": str(candidate.files[0])} if candidate.files else {})
