"""A step that turns class numbers into their names."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

from lodserve_kernels.signature import Slot
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.wording import byte_size, shown
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.step import Run, single
from lodserve_server.pipelines.table import Table
from lodserve_server.pipelines.text_files import read_text


class LabelsStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(["labels", "input", "column", "join"])
        path = scope.file(table.require("labels", str))
        self._file_name = path.name
        self._labels = np.array(read_labels(path), object)
        self._sizes = np.array([len(label.encode()) for label in self._labels])
        self._column = table.integer("column", 0, least=0) if "column" in table.values else None
        self._join = table.get("join", False)
        self._limits = scope.resources.limits
        self.reads = {"input": scope.key(table.require("input", str), "input")}
        self.outputs = [Slot("Out", "The labels.", ("string",))]

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        tensor = single(inputs, "input")
        classes = self._classes(tensor.data)
        if (size := int(self._sizes[classes].sum())) > self._limits.max_output_size:
            raise TooLargeError(
                f"the labels would take {byte_size(size)}, past {self._limits.output_limit()}"
            )
        labels = self._labels[classes.reshape(-1)].reshape(classes.shape)
        if not self._join:
            return {"Out": trusted_tensor(labels, tensor.lod)}
        if not tensor.lod:
            raise InvalidArgumentError("input has no LoD, so it has no sequences to join")
        texts = ["".join(labels[begin:end].flat) for begin, end in pairwise(tensor.lod[-1])]
        return {"Out": trusted_tensor(np.array(texts, object), tensor.lod[:-1])}

    def _classes(self, data: Array) -> Array:
        if self._column is not None:
            if data.ndim != 2 or data.shape[1] <= self._column:
                raise InvalidArgumentError(
                    f"input has shape {list(data.shape)}, but must be rows "
                    f"with a column {self._column}"
                )
            data = data[:, self._column]
        if data.dtype == object:
            raise InvalidArgumentError(f"input has dtype {dtype_name(data)}, but must hold numbers")
        known = (data >= 0) & (data < len(self._labels)) & (data == np.floor(data))
        if not known.all():
            raise InvalidArgumentError(
                f"class {data[~known][0]} has no label: "
                f"{self._file_name} names the classes 0 to {len(self._labels) - 1}"
            )
        return data.astype(np.intp)


def read_labels(path: Path) -> list[str]:
    parse = _parse_json if path.suffix.lower() == ".json" else _parse_lines
    labels = parse(read_text(path), path.name)
    if not labels:
        raise InvalidArgumentError(f"{path.name} holds no labels")
    return labels


def _parse_lines(text: str, name: str) -> list[str]:
    # str.splitlines would also split at characters that an editor shows within a line.
    labels = [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []
    if "" in labels:
        raise InvalidArgumentError(
            f"line {labels.index('') + 1} of {name} is blank, and may or may not stand for a "
            "class; delete it, give it a name, or list the labels in a .json file"
        )
    return labels


def _parse_json(text: str, name: str) -> list[str]:
    try:
        labels = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(labels, list):
        raise InvalidArgumentError(f'{name} must hold a list of strings, such as ["cat", "dog"]')
    for index, label in enumerate(labels):
        if not isinstance(label, str):
            raise InvalidArgumentError(
                f"label {index} of {name} is {shown(label)}, but must be a string"
            )
    return labels
