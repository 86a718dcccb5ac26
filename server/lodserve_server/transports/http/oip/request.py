"""An inference request's body: JSON, and after it the data of Triton's binary extension."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_proto import payload
from lodserve_proto.dtypes import TEXT, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import plain, shown
from lodserve_server.calls.exchange import Claim
from lodserve_server.json_tensors import from_json
from lodserve_server.transports.counting import COUNTERS, PackedItemCounter
from lodserve_server.transports.http.base64_reading import read_base64_array
from lodserve_server.transports.oip import conventions
from lodserve_server.transports.oip.conventions import Parameters, Part
from lodserve_server.transports.oip.inputs import Input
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
    counter: PackedItemCounter


class RequestReader:
    """Checks a request's fields. It ignores unknown ones, since clients add their own."""

    def __init__(
        self, binary: memoryview, limits: Limits, claim: Claim, is_image: Callable[[str], bool]
    ) -> None:
        self._binary, self._limits, self._claim, self._is_image = binary, limits, claim, is_image
        self._counter = PackedItemCounter(limits)
        self._header_size = 0

    async def read(self, document: Any) -> InferRequest:
        request = InferRequest(
            self._counted(field(document, "id", str, "")),
            self._parameters(document),
            [await self._input(name, each) for name, each in self._named(document, "inputs", None)],
            [(name, self._parameters(each)) for name, each in self._named(document, "outputs", [])],
            self._counter,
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

    async def _input(self, name: str, tensor: Any) -> Input:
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
            if datatype == "BYTES" and data is not None:
                data = _from_data(data, "string", payload.checked_shape(shape))
                self._counter.add_strings(data.size)
                if conventions.is_base64(parameters) or self._is_image(name):
                    data = await read_base64_array(data, self._claim)
        except InvalidArgumentError as error:
            raise error.within(plain(name)) from None
        count_strings = self._counter.add_strings

        def read(
            part: Part, dtype: str, shape: tuple[int, ...], shared: memoryview | None
        ) -> Array:
            if (raw := binary if shared is None else shared) is not None:
                return payload.from_raw(raw, dtype, shape, count_strings)
            return _as_text(data, dtype) if dtype in TEXT else _from_data(data, dtype, shape)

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


def _from_data(data: Any, dtype: str, shape: tuple[int, ...]) -> Array:
    return from_json({"dtype": dtype, "shape": list(shape), "data": data}).data


def _as_text(array: Array, dtype: str) -> Array:
    """Converts between strings and their UTF-8."""
    if dtype_name(array) == dtype:
        return array
    if dtype == "bytes":
        return payload.from_values([text.encode() for text in array.flat], dtype, array.shape)
    texts = [payload.decoded_text(item, index) for index, item in enumerate(array.flat)]
    return payload.from_values(texts, dtype, array.shape)
