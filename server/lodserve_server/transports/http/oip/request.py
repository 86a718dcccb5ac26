"""An inference request's body: JSON, and after it the data of Triton's binary extension."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_proto import payload
from lodserve_proto.dtypes import TEXT, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import plain, shown
from lodserve_server.json_tensors import from_json
from lodserve_server.transports.counting import COUNTERS, PackedItemCounter
from lodserve_server.transports.oip import conventions
from lodserve_server.transports.oip.conventions import Parameters, Part
from lodserve_server.transports.oip.inputs import Input, from_base64
from lodserve_server.transports.oip.shared_memory import REGION

JSON_LENGTH = "Inference-Header-Content-Length"
BINARY_SIZE = "binary_data_size"

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a bool"}

_Value = TypeVar("_Value")


def json_length(header: str | None, body: bytes) -> int:
    if header is None:
        return len(body)
    if header == "0":
        raise InvalidArgumentError(
            f"{JSON_LENGTH} is 0, but the body must start with JSON; "
            "POST /v1/run/NAME takes a bare file"
        )
    if not (header.isascii() and header.isdigit() and len(header) < 20) or int(header) > len(body):
        raise InvalidArgumentError(
            f"{JSON_LENGTH} = {shown(header)}, but must be the size of the JSON "
            f"at the start of the body's {len(body)} bytes"
        )
    return int(header)


def field(owner: Any, name: str, kind: type[_Value], default: _Value | None = None) -> _Value:
    """A member of a JSON object. It is required unless it has a default, for which null stands."""
    if type(owner) is not dict:
        raise InvalidArgumentError(f"expected an object with the field {name}, not {shown(owner)}")
    value = owner.get(name)
    if value is None and (value := default) is None:
        raise InvalidArgumentError(f"the field {name} is missing")
    if type(value) is not kind:
        raise InvalidArgumentError(f"{name} = {shown(value)}, but must be {_KINDS[kind]}")
    return value


class InferRequest(NamedTuple):
    id: str
    parameters: Parameters
    inputs: list[Input]
    outputs: list[tuple[str, Parameters]]


class RequestReader:
    """Checks a request's fields. It ignores unknown ones, since clients add their own."""

    def __init__(self, binary: memoryview, limits: Limits, counter: PackedItemCounter) -> None:
        self._binary, self._limits, self._counter = binary, limits, counter
        self._header_size = 0

    def read(self, document: Any) -> InferRequest:
        request = InferRequest(
            self._counted(field(document, "id", str, "")),
            self._parameters(document),
            [self._input(name, each) for name, each in self._named(document, "inputs", None)],
            [(name, self._parameters(each)) for name, each in self._named(document, "outputs", [])],
        )
        if self._binary:
            raise InvalidArgumentError(
                f"the body has {len(self._binary)} bytes that no input's {BINARY_SIZE} covers"
            )
        return request

    def _named(
        self, document: Any, key: str, default: list[Any] | None
    ) -> Iterator[tuple[str, Any]]:
        tensors = field(document, key, list, default)
        if len(tensors) > self._limits.max_tensors:
            raise self._limits.refusal(*COUNTERS[key])
        for index, tensor in enumerate(tensors):
            try:
                name = self._counted(field(tensor, "name", str))
            except InvalidArgumentError as error:
                raise error.within(f"{key}[{index}]") from None
            yield name, tensor

    def _parameters(self, owner: Any) -> Parameters:
        given = field(owner, "parameters", dict, {})
        return {
            self._counted(name): self._counted(value)
            for name, value in given.items()
            if value is not None
        }

    def _counted(self, value: Any) -> Any:
        """Adds a name or a parameter to the header's size, and returns it."""
        if isinstance(value, list | np.ndarray):
            return [self._counted(item) for item in value]
        self._header_size += 1 + (len(value) if type(value) is str else 0)
        if self._header_size > self._limits.max_header_size:
            raise self._limits.refusal(*COUNTERS["header"])
        return value

    def _input(self, name: str, tensor: Any) -> Input:
        try:
            datatype = self._counted(field(tensor, "datatype", str))
            shape, parameters = field(tensor, "shape", list), self._parameters(tensor)
            if not all(type(size) is int for size in shape):
                raise InvalidArgumentError(f"shape = {shown(shape)}, but must hold integers")
            data, binary = tensor.get("data"), self._take_binary(parameters)
            if (data is not None) + (binary is not None) + (REGION in parameters) != 1:
                raise InvalidArgumentError(
                    f"give exactly one of data and the parameters {BINARY_SIZE} and {REGION}"
                )
        except InvalidArgumentError as error:
            raise error.within(plain(name)) from None
        counter, is_marked = self._counter, conventions.is_base64(parameters)

        def read(
            part: Part, dtype: str, shape: tuple[int, ...], shared: memoryview | None
        ) -> Array:
            if (raw := binary if shared is None else shared) is not None:
                return payload.from_raw(raw, dtype, shape, counter.add_strings)
            given = "string" if dtype in TEXT else dtype
            array = from_json({"dtype": given, "shape": list(shape), "data": data}).data
            if dtype not in TEXT:
                return array
            counter.add_strings(array.size)
            is_base64 = is_marked or conventions.takes_images(part.slot)
            return _as_text(array, dtype, is_base64=is_base64)

        return Input(name, datatype, shape, parameters, read)

    def _take_binary(self, parameters: Parameters) -> memoryview | None:
        if BINARY_SIZE not in parameters:
            return None
        size, left = field(parameters, BINARY_SIZE, int), self._binary
        if not 0 <= size <= len(left):
            raise InvalidArgumentError(
                f"{BINARY_SIZE} = {size}, but {len(left)} bytes are left after the JSON "
                f"(see {JSON_LENGTH}) and the earlier inputs"
            )
        self._binary = left[size:]
        return left[:size]


def _as_text(strings: Array, dtype: str, *, is_base64: bool) -> Array:
    if dtype == "string" and not is_base64:
        return strings
    texts = strings.ravel().tolist()
    items: list[Any] = from_base64(texts) if is_base64 else [text.encode() for text in texts]
    if dtype == "string":
        items = [payload.decoded_text(item, index) for index, item in enumerate(items)]
    return payload.from_values(items, dtype, strings.shape)
