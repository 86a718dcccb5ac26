"""Maps slots, LoD, dtypes and attributes to the Open Inference Protocol's flat tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from lodserve_kernels.signature import Signature, Slot
from lodserve_proto.attributes import Attribute, as_attributes, parse_attribute
from lodserve_proto.dtypes import FLOATS, INTEGERS, Array
from lodserve_proto.errors import InvalidArgumentError, NotFoundError
from lodserve_proto.lod import checked_lod
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.wording import plain, shown, unknown_name
from lodserve_server.context import Session

VERSION = "1"
DATATYPES = {
    "bool": "BOOL",
    **{name: name.upper() for name in INTEGERS},
    **{name: name.replace("float", "FP") for name in FLOATS},
    "string": "BYTES",
    "bytes": "BYTES",
}

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_NUMBER = r"(0|[1-9][0-9]{0,8})"
_ITEM = re.compile(rf"(.+)\.{_NUMBER}")
_LEVEL = re.compile(rf"(.+)\.lod\.{_NUMBER}")
# Triton's and MLServer's clients add these parameters for their own servers. None is an attribute.
_RESERVED = re.compile(
    "sequence_(id|start|end)|priority|timeout|headers|binary_data_output|triton_.*|content_type"
)

Parameters: TypeAlias = Mapping[str, object]  # A parameter without a value is None.

_Value = TypeVar("_Value")


class Part(NamedTuple):
    """What a tensor's name refers to: a slot (`X`), a list item (`X.1`) or a level (`X.lod.0`)."""

    slot: Slot
    item: int | None = None  # The index within a list slot.
    level: int | None = None  # The LoD level, or None for the tensor's data.


def check_version(version: str) -> None:
    if version not in ("", VERSION):
        raise NotFoundError(f"unknown version {shown(version)}; the only one is {VERSION!r}")


def level_name(name: str, level: int) -> str:
    return f"{name}.lod.{level}"


def part_named(name: str, slots: Mapping[str, Slot], kind: str) -> Part:
    if name in slots:
        return Part(slots[name])
    owner, level = name, None
    if match := _LEVEL.fullmatch(name):
        owner, level = match[1], int(match[2])
    if owner in slots:
        return Part(slots[owner], None, level)
    if (match := _ITEM.fullmatch(owner)) and match[1] in slots:
        if not slots[match[1]].is_list:
            raise InvalidArgumentError(f"{name} names an item, but {match[1]} is not a list")
        return Part(slots[match[1]], int(match[2]), level)
    hint = "; a LoD level is named like X.lod.0" if "lod" in name.lower() else ""
    raise InvalidArgumentError(unknown_name(kind, name, slots) + hint)


def input_parts(names: Iterable[str], signature: Signature) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for name in names:
        if name in parts:
            hint = f"; number the items: {name}.0, {name}.1" if parts[name].slot.is_list else ""
            raise InvalidArgumentError(f"input {name} is given twice{hint}")
        parts[name] = part_named(name, signature.inputs, "input")
    return parts


def dtype_of(datatype: str, slot: Slot) -> str:
    dtype = _DTYPES.get(datatype)
    if dtype is None:
        raise InvalidArgumentError(unknown_name("datatype", datatype, _DTYPES))
    is_text = dtype == "bytes" and "string" in slot.dtypes and "bytes" not in slot.dtypes
    return "string" if is_text else dtype


def takes_images(slot: Slot) -> bool:
    return slot.dtypes == ("bytes", "uint8")


def is_base64(parameters: Parameters) -> bool:
    """Whether a tensor has MLServer's mark for base64."""
    return parameters.get("content_type") == "base64"


def join_inputs(arrays: Mapping[str, tuple[Part, Array]]) -> Tensors:
    """Builds the inputs from flat arrays: attaches LoD levels and collects the items of lists."""
    levels: dict[str, dict[int, Array]] = {}
    for name, (part, array) in arrays.items():
        if part.level is not None:
            owner = name.rpartition(".lod.")[0]
            if owner not in arrays:
                raise InvalidArgumentError(f"{name} is given without {owner}")
            levels.setdefault(owner, {})[part.level] = array

    inputs: Tensors = {}
    lists: dict[str, dict[int, Tensor]] = {}
    for name, (part, array) in arrays.items():
        if part.level is None:
            tensor = _with_lod(name, array, levels.get(name))
            if part.item is None:
                inputs[name] = tensor
            else:
                lists.setdefault(part.slot.name, {})[part.item] = tensor
    for name, items in lists.items():
        if name in inputs:
            raise InvalidArgumentError(f"both {name} and {name}.{min(items)} are given; use one")
        inputs[name] = _in_order(items, name)
    return inputs


def attributes_of(parameters: Parameters, signature: Signature) -> dict[str, Attribute]:
    attrs: dict[str, object] = {}
    for name, value in parameters.items():
        attr = signature.attrs.get(name)
        if attr is None:
            if _RESERVED.fullmatch(name):
                continue
            raise InvalidArgumentError(unknown_name("attribute", name, signature.attrs))
        if value is None:
            raise InvalidArgumentError(f"attribute {plain(name)}: none of its value fields is set")
        if isinstance(value, str):
            attrs[name] = parse_attribute(name, attr.type_name, value)
        else:
            attrs[name] = [value] if attr.is_list and not isinstance(value, list) else value
    return as_attributes(attrs)


def session_of(parameters: Parameters) -> Session | None:
    """Reads Triton's parameters of a sequence. An id of 0 or "" stands for none."""

    def value_of(name: str, *kinds: type, rule: str) -> object:
        value = parameters.get(name)
        if value is not None and type(value) not in kinds:
            raise InvalidArgumentError(f"{name} = {shown(value)}, but must be {rule}")
        return value

    name = value_of("sequence_id", int, str, rule="an integer or a string")
    starts = value_of("sequence_start", bool, rule="a bool")
    ends = value_of("sequence_end", bool, rule="a bool")
    return Session(str(name), bool(starts), bool(ends)) if name else None


def _with_lod(name: str, data: Array, levels: Mapping[int, Array] | None) -> Tensor:
    if not levels:
        return trusted_tensor(data)
    ordered = _in_order(levels, f"{name}.lod")
    try:
        return trusted_tensor(data, checked_lod(ordered, data.shape))
    except InvalidArgumentError as error:
        raise error.within(name) from None


def _in_order(numbered: Mapping[int, _Value], stem: str) -> list[_Value]:
    for number in range(len(numbered)):
        if number not in numbered:
            raise InvalidArgumentError(f"{stem}.{max(numbered)} is given without {stem}.{number}")
    return [numbered[number] for number in range(len(numbered))]
