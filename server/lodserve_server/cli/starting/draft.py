"""A pipeline.toml that is being written, and the heads that add to it after the model's step."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lodserve_server.pipelines.loading import FORMAT

_LINE_WIDTH = 100
# A `#` inside a string starts no comment.
_COMMENTED = re.compile(r'((?:"(?:\\.|[^"\\])*"|[^"#])+)  (# .*)')


@dataclass
class Draft:
    """The values of `inputs`, `attrs` and `outputs` are TOML, which may end in a comment."""

    taken: set[str]  # The names that no step may have.
    doc: str = "Runs a model."
    inputs: dict[str, str] = field(default_factory=dict)
    attrs: dict[str, str] = field(default_factory=dict)
    steps: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # `init` prints these.
    prepare: str | None = None  # The step that prepares the first image input.
    detections: str | None = None  # A detector's final `[K, 6]` rows.

    def fresh(self, wanted: str) -> str:
        """A name that is easy to type, and that no other has."""
        name = stem = re.sub(r"\W+", "_", wanted, flags=re.ASCII).strip("_") or "value"
        count = 1
        while name in self.taken:
            count += 1
            name = f"{stem}_{count}"
        self.taken.add(name)
        return name

    def add_step(self, wanted: str, lines: Sequence[str], comment: str = "") -> str:
        """Returns the step's name."""
        name = self.fresh(wanted)
        self.steps.append(f"# {comment}\n" * bool(comment) + _section(f"steps.{name}", lines))
        return name

    def add_output(self, name: str, value: str, doc: str) -> None:
        self.outputs[name] = f"{{ from = {quoted(value)}, doc = {quoted(doc)} }}"

    def text(self) -> str:
        head = f"format = {FORMAT}\ndoc = {quoted(self.doc)}\n"
        attrs = [_table("attrs", self.attrs)] if self.attrs else []
        inputs, outputs = _table("inputs", self.inputs), _table("outputs", self.outputs)
        return "\n".join([head, inputs, *attrs, *self.steps, outputs])


class Head(Protocol):
    """Turns a kind of model's outputs into results."""

    @property
    def reads(self) -> Sequence[str]:
        """The model's outputs that it uses up. The others stay outputs of the pipeline."""

    def write(self, draft: Draft, model: str) -> None:
        """Adds attributes, steps and outputs. `model` names the model's step."""


def key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else quoted(name)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(quoted, texts))}]"


def _table(name: str, values: dict[str, str]) -> str:
    return _section(name, [f"{key(each)} = {value}" for each, value in values.items()])


def _section(name: str, lines: Sequence[str]) -> str:
    return "\n".join([f"[{name}]", *map(_fitted, lines), ""])


def _fitted(line: str) -> str:
    """Moves a comment above its line, if the two are too long together."""
    parts = _COMMENTED.fullmatch(line) if len(line) > _LINE_WIDTH else None
    return f"{parts[2]}\n{parts[1]}" if parts else line
