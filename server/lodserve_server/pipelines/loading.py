"""Loads a pipeline from its folder. Every error names the file, the place in it, and the cause."""

import dataclasses
import re
import tomllib
from collections.abc import Callable
from pathlib import Path

from lodserve_kernels.signature import Example, Signature, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.pipelines.declarations import (
    InputDeclaration,
    format_attrs,
    read_attr,
    read_input,
)
from lodserve_server.pipelines.findings import Findings
from lodserve_server.pipelines.fusing import fused_steps
from lodserve_server.pipelines.memory import Reservation
from lodserve_server.pipelines.per_image import read_per_image
from lodserve_server.pipelines.pipeline import Batching, Pipeline
from lodserve_server.pipelines.scope import Resources, Scope
from lodserve_server.pipelines.step import Step, keeps_state
from lodserve_server.pipelines.steps.constant import ConstantStep
from lodserve_server.pipelines.steps.images import ImageStep
from lodserve_server.pipelines.steps.labels import LabelsStep
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.steps.operator import OperatorStep
from lodserve_server.pipelines.steps.python import PythonStep
from lodserve_server.pipelines.steps.tokenizer import TokenizerStep
from lodserve_server.pipelines.steps.track import TrackStep
from lodserve_server.pipelines.table import Table, inside
from lodserve_server.pipelines.text_files import read_text

FILE_NAME = "pipeline.toml"
FORMAT = 2  # The newest. Every older one is read too.

# A step's kind is given by which of these keys it has.
_STEP_KINDS: dict[str, Callable[[Table, Scope], Step]] = {
    "op": OperatorStep,
    "model": ModelStep,
    "python": PythonStep,
    "labels": LabelsStep,
    "tokenizer": TokenizerStep,
    "constant": ConstantStep,
    "track": TrackStep,
}
_KEYS = ["format", "doc", "threads", "batching", "per_image", "inputs", "attrs", "steps", "outputs"]
_TOML_HINTS = {
    r"[\u2018\u2019\u201c\u201d]": "; use straight quotes",
    r"[\u00a0\u200b\u3000\ufeff]": "; retype its spaces, as one is a special character",
    r'"[^"]*\\': "; write / in a path, and \\\\ for a backslash",
    r"=\s*(True|False)\b": "; write true and false in lower case",
    r"=\s*(?!true|false)[A-Za-z$]": "; put text in quotes",
    r"[=,\[]\s*-?\.\d|=\s*-?\d+,\d+\s*$": "; write a number as 0.5",
    r"\{[^}]*$": "; keep { ... } on one line",
}


def load_pipeline(
    folder: Path, resources: Resources, memory: Reservation | None = None, text: str | None = None
) -> Pipeline:
    """Reads and checks a pipeline, and opens its models. `dry_run` is what first runs it.

    `text` stands in for the content of the folder's pipeline.toml.
    """
    with inside(f"{folder.name}/{FILE_NAME}"):
        document = read_document(text or read_text(folder / FILE_NAME))
        latency = document.choice("threads", "throughput", "latency") == "latency"
        findings = Findings(document.require("format", int))
        scope = Scope(folder, resources, findings, memory or Reservation(), latency=latency)
        inputs = _read_inputs(document, scope)
        _read_attrs(document, scope)

        decoders = {
            name: ImageStep(name, scope, inputs[name]) for name in inputs if inputs[name].is_image
        }
        for name, decoder in decoders.items():
            scope.add_outputs(name, decoder.outputs)
        steps = _read_steps(document, scope)
        images = [inputs[name] for name in decoders]
        for decoder in decoders.values():
            decoder.adapt_to(steps)
            for attr in format_attrs(decoder.format_attrs, images):
                scope.attrs.setdefault(attr.name, attr)

        results, outputs = _read_outputs(document, scope)
        signature = Signature(
            folder.name,
            document.get("doc", "").strip(),
            inputs=[declared.slot for declared in inputs.values()],
            outputs=outputs,
            attrs=list(scope.attrs.values()),
            example=Example({name: declared.example for name, declared in inputs.items()}),
        )
        return Pipeline(
            signature,
            {**decoders, **steps},
            results,
            latency,
            _read_batching(document, steps, scope),
            findings,
            fused=fused_steps(steps, results.values()),
            per_image=read_per_image(
                document, list(inputs), list(decoders), steps, scope.resources.limits
            ),
        )


def read_document(text: str) -> Table:
    try:
        document = Table(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"not valid TOML: {error}{_toml_hint(text, error)}") from None
    except (ValueError, RecursionError):
        raise InvalidArgumentError("a number is too long, or a value nested too deeply") from None
    _check_integers(document.values)
    if "format" not in document.values:
        raise InvalidArgumentError(f"the file must start with format = {FORMAT}")
    if (version := document.require("format", int)) not in range(1, FORMAT + 1):
        raise InvalidArgumentError(
            f"format = {version}, but this version of lodserve reads formats 1 to {FORMAT}"
        )
    document.allow(_KEYS)
    for section in ("inputs", "steps", "outputs"):
        if not document.values.get(section):
            header = "steps.NAME" if section == "steps" else section
            raise InvalidArgumentError(f"[{header}] is missing or empty")
    return document


def _check_integers(values: dict[str, object]) -> None:
    """Refuses integers wider than TOML's 64 bits. tomllib reads any, even too large for a float."""
    pending = list(values.items())
    while pending:
        key, node = pending.pop()
        if isinstance(node, dict):
            pending += node.items()
        elif isinstance(node, list):
            pending += [(key, item) for item in node]
        elif isinstance(node, int) and node.bit_length() > 64:
            raise InvalidArgumentError(f"{key} holds an int that is wider than 64 bits")


def _toml_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Returns the faulty line, with a hint if it shows a common mistake."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    hints = (hint for pattern, hint in _TOML_HINTS.items() if re.search(pattern, line))
    return f": {shown(line.strip(' '))}{next(hints, '')}"


def _check_name(name: str, scope: Scope) -> None:
    if not re.fullmatch(r"[\w-]+", name):
        raise InvalidArgumentError("a name may hold only letters, digits, _ and -")
    if scope.has(name):
        raise InvalidArgumentError("an input already has this name")


def _check_input_name(name: str, value: object) -> None:
    if not is_input_name(name):
        raise InvalidArgumentError("a name must be printable, and cannot hold =")
    if isinstance(value, dict) and len(value) == 1 and not value.keys() & {"type", "doc", "shape"}:
        dotted = f"{name}.{next(iter(value))}"
        raise InvalidArgumentError(
            f'the key type is missing; if the name is "{dotted}", put it in quotes'
        )


def is_input_name(name: str) -> bool:
    """The command line ends an input's name at the first =."""
    return bool(name) and name.isprintable() and "=" not in name


def _clashing_name(slots: list[Slot]) -> str | None:
    """Finds a name that the Open Inference Protocol would also give to a part of another slot."""
    by_name = {slot.name: slot for slot in slots}
    for name in by_name:
        level, item = re.fullmatch(r"(.+)\.lod\.\d+", name), re.fullmatch(r"(.+)\.\d+", name)
        if level and level[1] in by_name:
            return f"{name}: this is the name of a LoD level of {level[1]}"
        if item and item[1] in by_name and by_name[item[1]].is_list:
            return f"{name}: this is the name of an image of {item[1]}"
    return None


def _read_inputs(document: Table, scope: Scope) -> dict[str, InputDeclaration]:
    inputs = {}
    for name, value in document.require("inputs", dict).items():
        with inside(f"input {name}"):
            _check_input_name(name, value)
            inputs[name] = read_input(name, value)
            scope.add_input(inputs[name].slot)
    if problem := _clashing_name([declared.slot for declared in inputs.values()]):
        raise InvalidArgumentError(f"input {problem}")
    return inputs


def _read_attrs(document: Table, scope: Scope) -> None:
    for name, value in document.get("attrs", dict[str, object]()).items():
        with inside(f"attribute {name}"):
            _check_name(name, scope)
            scope.attrs[name], is_typed = read_attr(name, value, scope)
            if not is_typed:
                scope.untyped_attrs.add(name)


def _read_steps(document: Table, scope: Scope) -> dict[str, Step]:
    if isinstance(document.values.get("steps"), list):
        raise InvalidArgumentError("give each step a name: write [steps.NAME], not [[steps]]")
    steps = {}
    for name, value in document.require("steps", dict).items():
        with inside(f"step {name}"):
            _check_name(name, scope)
            table = Table(value)
            kind = next((key for key in _STEP_KINDS if key in table.values), None)
            if kind is None:
                raise InvalidArgumentError(f"it needs one of the keys {', '.join(_STEP_KINDS)}")
            step = steps[name] = _STEP_KINDS[kind](table, scope)
            scope.add_outputs(name, step.outputs)
            if isinstance(step, TokenizerStep):
                scope.tokens |= {f"{name}.{slot}": each for slot, each in step.tokens.items()}
            elif isinstance(step, ConstantStep):
                scope.constants.add(scope.key(name, name))
    return steps


def _read_outputs(document: Table, scope: Scope) -> tuple[dict[str, str], list[Slot]]:
    results, slots = {}, []
    for name, value in document.require("outputs", dict).items():
        with inside(f"output {name}"):
            table = Table(value if isinstance(value, dict) else {"from": value}, ["from", "doc"])
            results[name] = scope.key(table.require("from", str), "from")
            source = scope.slots[results[name]]
            if source.is_list:
                raise InvalidArgumentError(f"{shown(results[name])} is a list, not one tensor")
            doc = table.get("doc", source.doc)
            slots.append(dataclasses.replace(source, name=name, doc=doc, optional=False))
    if problem := _clashing_name(slots):
        scope.findings.broken_rule(f"output {problem}")
    return results, slots


def _read_batching(document: Table, steps: dict[str, Step], scope: Scope) -> Batching | None:
    if "batching" not in document.values:
        return None
    with inside("batching"):
        for name, step in steps.items():
            if keeps_state(step):
                raise InvalidArgumentError(
                    f"calls cannot be joined, since step {name} keeps a state for each caller; "
                    "remove [batching]"
                )
        table = Table(document.values["batching"], ["max_size", "max_wait_ms"])
        wait = table.get("max_wait_ms", 2.0)
        if not 0 <= wait <= 60_000:
            raise InvalidArgumentError(f"max_wait_ms = {wait}, but must be from 0 to 60000")
        axes = {
            name: scope.attrs[name].value_if_absent
            for step in steps.values()
            if isinstance(step, OperatorStep)
            for key, name in step.attrs.variable.items()
            if key == "axis"
        }
        return Batching(table.integer("max_size", 16, least=1), wait / 1000, axes)
