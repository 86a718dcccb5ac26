"""The inputs, attributes and outputs that a request to /v1/run gives, in any of its forms."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_kernels.signature import Signature
from lodserve_proto.attributes import Attribute, as_attributes, parse_attribute
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.v1.target_pb2 import SlotSpec
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.transports.counting import COUNTERS
from lodserve_server.transports.describe import describe
from lodserve_server.transports.http import forms
from lodserve_server.transports.http.forms import SHAPE_HEADER, Field
from lodserve_server.transports.http.json_reading import read_json
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.v1.tensors import TensorReader, is_json, takes_images
from lodserve_server.transports.slots import as_one, is_for

_ENVELOPE = ("inputs", "attrs", "outputs")


class Arguments(NamedTuple):
    inputs: Tensors
    attrs: dict[str, Attribute]
    outputs: list[str]


@lru_cache(128)
def slots_of(signature: Signature) -> dict[str, SlotSpec]:
    return {slot.name: slot for slot in describe("", signature).inputs}


class ArgumentReader:
    """The content decides how a body is read, since curl calls every body a URL-encoded form."""

    def __init__(self, link: HttpLink, signature: Signature, limits: Limits) -> None:
        self._link, self._signature, self._limits = link, signature, limits
        self._slots = slots_of(signature)
        self._reader = TensorReader(limits, link.claim)
        self._tensors: dict[str, list[Tensor]] = {}
        self._attrs: dict[str, Attribute] = {}
        self._outputs: list[str] = []
        for name, text in link.request.query.items():
            self._add_attr_text(name, text)
        for names in link.request.headers.getall("Lodserve-Outputs", ()):
            self._outputs += filter(None, map(str.strip, names.split(",")))

    async def read(self, body: bytes) -> Arguments:
        headers = self._link.request.headers
        kind, shape = headers.get("Content-Type", ""), headers.get(SHAPE_HEADER)
        if delimiter := forms.delimiter_of(kind, body):
            claim = self._link.claim
            return await self.read_form(
                await forms.multipart_fields(body, delimiter, self._limits, claim)
            )
        kind = kind.partition(";")[0].strip().lower()
        if shape is not None:
            await self._add_field(self._only_slot(), Field("", body, True, shape))
        elif self._is_json(kind, body):
            await self._add_document(await self._document(body))
        elif kind == "application/x-www-form-urlencoded" and self._begins_with_slot(body):
            return await self.read_form(forms.encoded_fields(body, self._limits))
        elif body:
            await self._add_field(self._only_slot(), Field("", body, True))
        return self._arguments()

    async def read_form(self, fields: list[Field]) -> Arguments:
        has_one_file = sum(field.is_file for field in fields) == 1
        for field in fields:
            if field.name in self._slots:
                await self._add_field(self._slots[field.name], field)
            elif field.name in self._signature.attrs:
                self._check_attrs_size(len(field.data))
                self._add_attr_text(field.name, field.data.decode(errors="replace"))
            elif field.is_file and has_one_file:
                await self._add_field(self._only_slot(), field)
            else:
                known = [*self._slots, *self._signature.attrs]
                raise InvalidArgumentError(unknown_name("field", field.name, known))
        return self._arguments()

    def _is_json(self, kind: str, body: bytes) -> bool:
        if kind == "application/octet-stream":  # A file for an input of bytes may hold anything.
            slots = self._slots.values()
            if any(is_for("bytes", slot) and not takes_images(slot) for slot in slots):
                return False
        return is_json(body) or (kind == "application/json" and body.startswith(b'"'))

    def _begins_with_slot(self, body: bytes) -> bool:
        return any(body.startswith(f"{name}=".encode()) for name in self._slots)

    async def _document(self, body: bytes) -> Any:
        try:
            return await read_json(body, self._limits, self._link.claim)
        except InvalidArgumentError as error:
            if not any(is_for("string", slot) for slot in self._slots.values()):
                raise
            raise InvalidArgumentError(
                f"""{error}. If it is plain text, send '["..."]'"""
            ) from None

    async def _add_document(self, document: Any) -> None:
        if type(document) is not dict or ("data" in document and "data" not in self._slots):
            document = {self._only_slot().name: document}
        for key, value in document.items():
            is_envelope = key == "inputs" and type(value) is dict and "data" not in value
            if key in self._slots and not is_envelope:
                await self._add_inputs({key: value})
            elif key == "inputs":
                is_named = type(value) is dict and (is_envelope or "data" in self._slots)
                await self._add_inputs(value if is_named else {self._only_slot().name: value})
            elif key == "attrs":
                self._add_attrs(value)
            elif key == "outputs":
                self._add_outputs(value)
            elif key in self._signature.attrs:
                self._add_attrs({key: value})
            else:
                known = [*_ENVELOPE, *self._slots, *self._signature.attrs]
                raise InvalidArgumentError(unknown_name("field", key, known))

    async def _add_inputs(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._slots:
                raise InvalidArgumentError(unknown_name("input", name, self._slots))
            if value is None:
                continue
            try:
                tensors = await self._reader.of_json(value, self._slots[name])
            except InvalidArgumentError as error:
                raise error.within(f"input {name}") from None
            self._tensors.setdefault(name, []).extend(tensors)

    async def _add_field(self, slot: SlotSpec, field: Field) -> None:
        try:
            tensors = await self._reader.of_field(field, slot)
        except InvalidArgumentError as error:
            raise error.within(f"input {slot.name}") from None
        self._tensors.setdefault(slot.name, []).extend(tensors)

    def _add_attrs(self, values: Any) -> None:
        if type(values) is dict:
            sized = (each for each in values.values() if isinstance(each, str | list | np.ndarray))
            self._check_attrs_size(len(values) + sum(map(_size, sized)))
        for name, value in as_attributes(values).items():
            if name in self._attrs:
                raise _twice(name)
            self._attrs[name] = value

    def _add_attr_text(self, name: str, text: str) -> None:
        """A list's attribute may be repeated."""
        attr = self._signature.attrs.get(name)
        if attr is None:
            raise InvalidArgumentError(unknown_name("attribute", name, self._signature.attrs))
        value, earlier = parse_attribute(name, attr.type_name, text), self._attrs.get(name)
        if isinstance(value, list) and isinstance(earlier, list):
            self._check_attrs_size(len(earlier) + len(value))
            value = earlier + value
        elif earlier is not None:
            raise _twice(name)
        self._attrs[name] = value

    def _check_attrs_size(self, size: int) -> None:
        if size > self._limits.max_header_size:
            raise self._limits.refusal(*COUNTERS["header"])

    def _add_outputs(self, names: Any) -> None:
        if type(names) is list and all(type(name) is str for name in names):
            self._outputs += names
        elif names is not None:
            raise InvalidArgumentError(f"outputs must be a list of names, not {shown(names)}")

    def _only_slot(self) -> SlotSpec:
        """The input that a value without a name is for."""
        slots = [slot for slot in self._slots.values() if not slot.optional]
        if len(slots := slots or list(self._slots.values())) != 1:
            raise InvalidArgumentError(
                f"name each input ({', '.join(self._slots)}), as a form's field or a key of JSON"
            )
        return slots[0]

    def _arguments(self) -> Arguments:
        inputs: Tensors = {
            name: tensors if self._slots[name].is_list else as_one(tensors, self._slots[name])
            for name, tensors in self._tensors.items()
        }
        return Arguments(inputs, self._attrs, self._outputs)


def _size(value: Any) -> int:
    return value.size if isinstance(value, np.ndarray) else len(value)


def _twice(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"attribute {name} is given twice")
