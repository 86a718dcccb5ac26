"""A step that turns class numbers into their names."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import TEXT_DTYPES, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.wording import byte_size
from lodserve_server.pipelines.classes import Classes, find_classes
from lodserve_server.pipelines.label_files import LabelFile, in_order, read_label_file
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.step import Run, Trace, single
from lodserve_server.pipelines.table import Table

_STRING = TEXT_DTYPES["string"]


class LabelsStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(["labels", "input", "column", "join", "numbered"])
        path = scope.file(table.require("labels", str))
        self._file_name = path.name
        self._file = read_label_file(path, table.find("numbered", bool))
        self._findings = scope.findings
        if self._file.problem:
            self._findings.broken_rule(self._file.problem)
        self._use(_labels_of(self._file, None))
        self._is_examined = False
        self._column = table.integer("column", 0, least=0) if "column" in table.values else None
        self.joins = table.get("join", False)
        self._limits = scope.resources.limits
        self._slots = scope.slots
        self.reads = {"input": scope.key(table.require("input", str), "input")}
        self.outputs = [Slot("Out", "The labels.", ("string",))]

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        tensor = single(inputs, "input")
        numbers = self._numbers(tensor.data)
        if not self._is_examined:
            # The labels are not final yet. `examine` reports a class without one, with the counts.
            numbers = np.where(self._are_known(numbers), numbers, 0)
        classes = self._classes(numbers)
        if (size := int(self._sizes[classes].sum())) > self._limits.max_output_size:
            raise TooLargeError(
                f"the labels would take {byte_size(size)}, past {self._limits.output_limit()}"
            )
        labels = self._labels[classes.reshape(-1)].reshape(classes.shape)
        if not self.joins:
            return {"Out": trusted_tensor(labels, tensor.lod)}
        if not tensor.lod:
            raise InvalidArgumentError("input has no LoD, so it has no sequences to join")
        texts = ["".join(labels[begin:end].flat) for begin, end in pairwise(tensor.lod[-1])]
        return {"Out": trusted_tensor(np.array(texts, _STRING), tensor.lod[:-1])}

    def examine(self, name: str, trace: Trace) -> None:
        """Settles how the file is read, and compares its labels with the classes."""
        classes = find_classes(self.reads["input"], self._column, trace)
        labels = _labels_of(self._file, classes)
        if classes and not _fit(labels, classes) and classes.total in self._open_sizes(trace):
            classes, labels = None, _labels_of(self._file, None)
        self._use(labels)
        self._is_examined = True
        self._report_reading(labels, classes)
        numbers = self._numbers(single({"input": trace.values[self.reads["input"]]}, "input").data)
        if classes is None:
            self._findings.note(
                f"step {name}: the number of classes is not known at load, so it was not compared "
                f"with the {len(labels)} labels of {self._file_name}"
            )
        elif not _fit(labels, classes):
            problem = self._miscount(labels, classes)
            if not self._are_known(numbers).all():
                raise InvalidArgumentError(problem)
            self._findings.broken_rule(problem)
        self._classes(numbers)

    def _use(self, labels: list[str]) -> None:
        self.labels = labels
        self._labels = np.array(labels, _STRING)
        self._sizes = np.array([len(label.encode()) for label in labels])

    def _open_sizes(self, trace: Trace) -> set[int]:
        """The sizes that the dry run made up, apart from the batch. A call may have others."""
        sizes = set()
        for key, slot in self._slots.items():
            if isinstance(given := trace.run.arguments.get(key), Tensor):
                shape = given.data.shape
                axes = list(zip(shape, slot.shape or [-1] * len(shape), strict=True))
                sizes |= {size for size, declared in axes[1:] or axes if declared == -1}
        return sizes

    def _report_reading(self, labels: list[str], classes: Classes | None) -> None:
        file, name = self._file, self._file_name
        if _is_ambiguous(file, classes):
            self._findings.broken_rule(
                f"the lines of {name} start with numbers from {min(file.numbered)}, which may be "
                "class numbers or part of the names; number them from 0, or set numbered = true "
                "or numbered = false"
            )
        if _goes_by_number(file, classes):
            if skipped := len(labels) - len(file.numbered):
                self._findings.note(
                    f"{name} skips {skipped} of the classes 0 to {len(labels) - 1}; "
                    "each of those is named by its number"
                )
        elif added := len(labels) - len(file.listed):
            self._findings.note(
                f"{name} is read as a dictionary without CTC's blank"
                + (" and the space, which are added" if added == 2 else ", which is added")
            )

    def _miscount(self, labels: list[str], classes: Classes) -> str:
        held = f"{len(labels)} labels"
        if _goes_by_number(self._file, classes) and len(self._file.numbered) != len(labels):
            numbers = self._file.numbered
            held = f"{len(numbers)} labels, numbered from {min(numbers)} to {max(numbers)}"
        problem = (
            f"{self._file_name} has {held}, but step {classes.step} chooses among "
            f"{classes.total} classes (0 to {classes.total - 1})"
        )
        if classes.blank is not None:
            return f"{problem}; a dictionary may leave out only the blank and a final space"
        if abs(len(labels) - classes.total) == 1:
            return f"{problem}; check whether only one of them counts a background class"
        return problem

    def _numbers(self, data: Array) -> Array:
        if self._column is not None:
            if data.ndim != 2 or data.shape[1] <= self._column:
                raise InvalidArgumentError(
                    f"input has shape {list(data.shape)}, but must be rows "
                    f"with a column {self._column}"
                )
            data = data[:, self._column]
        if data.dtype == object:
            raise InvalidArgumentError(f"input has dtype {dtype_name(data)}, but must hold numbers")
        return data

    def _are_known(self, numbers: Array) -> Array:
        whole = numbers == np.floor(numbers)
        known: Array = (numbers >= 0) & (numbers < len(self._labels)) & whole
        return known

    def _classes(self, numbers: Array) -> Array:
        if not (known := self._are_known(numbers)).all():
            raise InvalidArgumentError(
                f"class {numbers[~known][0]} has no label: "
                f"{self._file_name} names the classes 0 to {len(self._labels) - 1}"
            )
        return numbers.astype(np.intp)


def read_labels(path: Path) -> list[str]:
    """The name of each class from 0, as far as the file alone tells."""
    file = read_label_file(path)
    if file.problem:
        raise InvalidArgumentError(file.problem)
    return _labels_of(file, None)


def _labels_of(file: LabelFile, classes: Classes | None) -> list[str]:
    if _goes_by_number(file, classes):
        return in_order(file.numbered)
    if classes and classes.blank is not None:
        return _completed(file.listed, classes.total, classes.blank)
    return file.listed


def _goes_by_number(file: LabelFile, classes: Classes | None) -> bool:
    if not (file.listed and file.numbered):
        return bool(file.numbered)
    if classes and classes.total == len(file.listed):
        return False
    return _looks_numbered(file) or (classes is not None and classes.total > max(file.numbered))


def _looks_numbered(file: LabelFile) -> bool:
    return not file.may_be_names or min(file.numbered) == 1


def _is_ambiguous(file: LabelFile, classes: Classes | None) -> bool:
    """Lines numbered from 1 may count the classes from 1, skip class 0, or be names as they are."""
    if not (file.listed and file.numbered):
        return False
    if classes:
        return _looks_numbered(file) and classes.total == len(file.listed)
    return file.may_be_names and min(file.numbered) == 1


def _completed(characters: list[str], total: int, blank: int) -> list[str]:
    """Adds what a PaddleOCR dictionary leaves out: the blank, and a space as the last class."""
    missing = total - len(characters)
    if missing == 1 and blank == len(characters):
        return [*characters, ""]
    # A first entry such as "<blank>" is no character, so the file lacks something else.
    if missing in (1, 2) and blank == 0 and len(characters[0]) == 1:
        return ["", *characters, " "][:total]
    return characters


def _fit(labels: list[str], classes: Classes) -> bool:
    """A background that is the last class needs no label, since it moves no other."""
    return len(labels) == classes.total or len(labels) == classes.background == classes.total - 1
