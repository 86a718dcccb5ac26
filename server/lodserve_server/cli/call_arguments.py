"""Turns the arguments of `lodserve call` into the inputs and attributes that a target declares."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from lodserve_proto.attributes import Attribute, parse_attribute
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.v1.target_pb2 import SlotSpec, Target
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.cli import tensor_files
from lodserve_server.json_tensors import from_json, parse_json
from lodserve_server.transports.slots import as_one, is_for

_JSON_OPENERS = ("[", "{", '"')
_TENSOR_FILE = re.compile(r"(?P<path>.+\.(?:npy|npz|json))(?::(?P<key>.+))?", re.IGNORECASE)

lod_option = click.option(
    "--lod", "lods", multiple=True, metavar="[SLOT=]OFFSETS", help="An input's LoD."
)
attr_option = click.option(
    "--attr", "attrs", multiple=True, metavar="NAME=VALUE", help="An attribute."
)


def read_inputs(
    target: Target, words: Sequence[str], lods: Sequence[str]
) -> dict[str, list[Tensor]]:
    """Returns each slot's tensors, in order. Only a list slot has more than one."""
    slots = {slot.name: slot for slot in target.inputs}
    inputs: dict[str, list[Tensor]] = {}
    for word in words:
        for name, tensor in _named_tensors(word, slots):
            inputs.setdefault(name, []).append(tensor)
    for name, tensors in inputs.items():
        if name in slots and not slots[name].is_list:
            inputs[name] = [as_one(tensors, slots[name])]
    _attach_lods(inputs, lods)
    return inputs


def given_files(words: Sequence[str], slot: str) -> list[Path]:
    """Returns the files that the arguments may have put into `slot`, except tensor files."""
    values = [value for name, value in map(split_word, words) if name in (slot, None)]
    return [expanded_path(value) for value in values if _is_file(value) and not _tensor_file(value)]


def read_attrs(target: Target, words: Sequence[str]) -> dict[str, Attribute]:
    specs = {spec.name: spec for spec in target.attrs}
    attrs: dict[str, Attribute] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise InvalidArgumentError(f"--attr takes NAME=VALUE, not {shown(word)}")
        if name in attrs:
            raise InvalidArgumentError(f"attribute {name} is given twice")
        spec = _declared(name, specs, "attribute")
        attrs[name] = parse_attribute(name, spec.type + " list" * spec.is_list, text)
    return attrs


def _declared(name: str, specs: dict[str, Any], kind: str) -> Any:
    if name not in specs:
        raise InvalidArgumentError(unknown_name(kind, name, specs))
    return specs[name]


def split_word(word: str) -> tuple[str | None, str]:
    name, equals, value = word.partition("=")
    is_named = equals and not word.startswith(_JSON_OPENERS) and not _is_file(word)
    return (name, value) if is_named else (None, word)


def _is_file(text: str) -> bool:
    return os.path.isfile(expanded_path(text))  # noqa: PTH113  Path.is_file raises on a long text.


def _is_json(value: str) -> bool:
    return value.lstrip().startswith(_JSON_OPENERS) and not _is_file(value)


def _tensor_file(value: str) -> tuple[Path, str | None] | None:
    match = None if _is_json(value) else _TENSOR_FILE.fullmatch(value)
    return (expanded_path(match["path"]), match["key"]) if match else None


def expanded_path(text: str) -> Path:
    # A shell does not always expand the tilde in SLOT=~/file. Path.expanduser is avoided because it
    # raises an error for an unknown user.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _named_tensors(word: str, slots: dict[str, SlotSpec]) -> Iterator[tuple[str, Tensor]]:
    name, value = split_word(word)
    file = _tensor_file(value)
    if name is None and file and file[1] is None:
        tensors = tensor_files.load_all(file[0])
        if len(tensors) == 1 and not tensors.keys() & slots:
            tensors = {_only_input(slots, word): tensors.popitem()[1]}
        yield from tensors.items()
        return
    slot = _declared(_only_input(slots, word) if name is None else name, slots, "input")
    try:
        yield slot.name, _tensor(value, slot)
    except InvalidArgumentError as error:
        if is_for("string", slot) and not (file and _is_file(str(file[0]))):
            error = InvalidArgumentError(f"""{error}. If it is plain text, write '["..."]'""")
        raise error.within(f"input {slot.name}") from None


def _only_input(slots: dict[str, SlotSpec], word: str) -> str:
    required = [name for name, slot in slots.items() if not slot.optional]
    if len(required) != 1:
        raise InvalidArgumentError(
            f"write SLOT=VALUE to say which input {shown(word)} is: {', '.join(slots)}"
        )
    return required[0]


def _tensor(value: str, slot: SlotSpec) -> Tensor:
    if _is_json(value):
        return from_json(parse_json(value))
    if file := _tensor_file(value):
        return tensor_files.load_one(*file, slot.name)
    if is_for("bytes", slot):
        return Tensor(np.array(tensor_files.load_bytes(expanded_path(value)), object))
    if is_for("string", slot):
        return Tensor(np.array(value, object))
    try:
        return from_json(parse_json(f"[{value}]" if "," in value else value))
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"{shown(value)} is neither JSON, such as [1,2,3], nor a .npy, .npz or .json file"
        ) from None


def _attach_lods(inputs: dict[str, list[Tensor]], words: Sequence[str]) -> None:
    given: dict[str, list[str]] = {}
    for word in words:
        name, value = split_word(word)
        if name is None and len(inputs) != 1:
            raise InvalidArgumentError(
                f"write --lod SLOT=OFFSETS to say which input {shown(word)} is for"
            )
        name = next(iter(inputs)) if name is None else name
        given.setdefault(name, []).append(value)
    for name, values in given.items():
        if name not in inputs:
            raise InvalidArgumentError(f"--lod names {shown(name)}, but no such input is given")
        if len(values) != len(inputs[name]):
            raise InvalidArgumentError(
                f"{name} needs one --lod for each of its tensors ({len(inputs[name])}), "
                f"but has {len(values)}; write several levels as [[0,1,2],[0,3,5]]"
            )
        try:
            pairs = zip(inputs[name], values, strict=True)
            inputs[name] = [Tensor(tensor.data, _levels(value)) for tensor, value in pairs]
        except InvalidArgumentError as error:
            raise error.within(f"input {name}") from None


def _levels(value: str) -> Any:
    if file := _tensor_file(value):
        levels = tensor_files.load_one(*file, "LoD").data.tolist()
    else:
        try:
            levels = parse_json(value if value.lstrip().startswith("[") else f"[{value}]")
        except InvalidArgumentError:
            raise InvalidArgumentError(
                f"--lod takes offsets such as 0,3,5 or [[0,3,5]], not {shown(value)}"
            ) from None
    is_flat = isinstance(levels, list) and levels and not isinstance(levels[0], list)
    return [levels] if is_flat else levels
