"""What a step can refer to while its pipeline is being loaded."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lodserve_kernels.limits import Limits
from lodserve_kernels.signature import Attr, Slot
from lodserve_proto.attributes import Attribute, as_attributes
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.pipelines.class_attrs import ClassAttr
from lodserve_server.pipelines.findings import Findings
from lodserve_server.pipelines.memory import Reservation

_FETCHED_FILES = ("model.onnx", "tokenizer.json", "labels.json")


@dataclass(frozen=True)
class Resources:
    """The cores and the limits that the server gives every pipeline."""

    fast_cpus: tuple[int, ...]
    pin: bool
    limits: Limits
    max_image_pixels: int
    workers: int = 1


@dataclass(frozen=True)
class Tokens:
    """What a model step needs to know about a tokenizer's output."""

    pad_id: int
    pads_left: bool
    max_length: int


class StepAttrs:
    """A step's attributes. Each is a fixed value, or "$name" for an attribute of the pipeline."""

    def __init__(self, values: dict[str, Any], scope: "Scope") -> None:
        self.fixed: dict[str, Attribute] = {}
        self.variable: dict[str, str] = {}
        for key, value in as_attributes(values).items():
            if not (isinstance(value, str) and value.startswith("$")):
                self.fixed[key] = value
            elif value[1:] in scope.attrs:
                self.variable[key] = value[1:]
            else:
                problem = unknown_name("attribute", value[1:], scope.attrs)
                raise InvalidArgumentError(f"{key}: {problem}")

    def given(self, arguments: dict[str, Any]) -> dict[str, Attribute]:
        return self.fixed | {key: arguments[name] for key, name in self.variable.items()}


class Scope:
    """The inputs, attributes and earlier outputs that a step may refer to.

    Each value has a key, which is an input's name or "step.Output".
    """

    def __init__(
        self,
        folder: Path,
        resources: Resources,
        findings: Findings,
        memory: Reservation,
        *,
        latency: bool,
    ) -> None:
        self.findings = findings
        self.memory = memory  # A step takes from it what loading its files will need.
        self.folder = folder
        self.resources = resources
        self.latency = latency
        self.attrs: dict[str, Attr] = {}
        self.untyped_attrs: set[str] = set()
        self.slots: dict[str, Slot] = {}
        self.tokens: dict[str, Tokens] = {}  # By key, as is `constants`.
        self.constants: set[str] = set()
        self._keys: dict[str, str] = {}

    def add_input(self, slot: Slot) -> None:
        self.slots[slot.name] = slot
        self._keys[slot.name] = slot.name

    def add_outputs(self, step: str, outputs: list[Slot]) -> None:
        """Adds a step's outputs. The step's name alone refers to the first of them."""
        self._keys[step] = f"{step}.{outputs[0].name}"
        for slot in outputs:
            key = f"{step}.{slot.name}"
            if key in self.slots:
                raise InvalidArgumentError(f"its output {key} has the name of an input")
            self.slots[key], self._keys[key] = slot, key

    def has(self, name: str) -> bool:
        return name in self._keys

    def key(self, reference: object, what: str) -> str:
        """Returns the key of the value that `reference` names. Errors start with `what`."""
        if not isinstance(reference, str):
            raise InvalidArgumentError(
                f"{what} = {shown(reference)}, but must name an input or an earlier step's output"
            )
        if reference not in self._keys:
            raise InvalidArgumentError(f"{what}: {unknown_name('value', reference, self._keys)}")
        return self._keys[reference]

    def adopt(self, name: str, declared: Attr) -> None:
        """Narrows a pipeline's attribute to the type and range of the operator's attribute."""
        own = self.attrs[name]
        if isinstance(own, ClassAttr):
            if (declared.kind, declared.is_list) != (int, own.is_list):
                given = "a list of class numbers" if own.is_list else "one class number"
                raise InvalidArgumentError(
                    f"${name} gives {given}, but {declared.name} is of type {declared.type_name}"
                )
            return
        default = None if own.default is None else declared.check(own.default)
        if name in self.untyped_attrs:
            self.untyped_attrs.remove(name)
            own = dataclasses.replace(
                own, kind=declared.kind, is_list=declared.is_list, default=default
            )
        for choice in own.choices:
            dataclasses.replace(declared, is_list=False).check(choice)
        self.attrs[name] = dataclasses.replace(
            own,
            doc=own.doc or declared.doc,
            minimum=max(
                (m for m in (own.minimum, declared.minimum) if m is not None), default=None
            ),
            maximum=min(
                (m for m in (own.maximum, declared.maximum) if m is not None), default=None
            ),
            choices=own.choices or declared.choices,
        )

    def file(self, name: str) -> Path:
        path = self.folder / name.replace("\\", "/")
        if not path.is_file():
            problem = f"the folder has no file {shown(name)}"
            if name in _FETCHED_FILES:
                problem += (
                    "; if this is a ready-made pipeline, fetch its model with "
                    f"`python deploy/pipelines/fetch.py {self.folder.name} --into DIR`, "
                    "where DIR holds this folder"
                )
            raise InvalidArgumentError(problem)
        return path
