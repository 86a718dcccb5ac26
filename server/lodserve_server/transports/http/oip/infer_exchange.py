"""Decodes a REST inference request, and encodes its reply as JSON, binary data or both."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import orjson

from lodserve_kernels.plan import Output
from lodserve_proto import payload
from lodserve_proto.attributes import Attribute
from lodserve_proto.codec import Timings
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.reply import Layout, Reply
from lodserve_server.context import Session
from lodserve_server.transports.http.json_reading import read_json
from lodserve_server.transports.http.json_writing import joined, write_json
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.oip.request import (
    BINARY_SIZE,
    JSON_LENGTH,
    InferRequest,
    RequestReader,
    field,
    json_length,
)
from lodserve_server.transports.http.responses import JSON, Response
from lodserve_server.transports.oip import conventions
from lodserve_server.transports.oip.inputs import decode_inputs
from lodserve_server.transports.oip.outputs import FlatOutput, RequestedOutputs
from lodserve_server.transports.oip.shared_memory import REGION

_ALIGNMENT = 16
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_SMALLEST_COMPRESSED = 1024

_Piece = bytes | tuple[str, Output]


class InferExchange:
    """The `HttpExchange` of one call to /v2/models/NAME/infer."""

    version: str
    step_seconds: Mapping[str, float]

    @classmethod
    async def read(cls, backend: Backend, link: HttpLink, body: bytes) -> "InferExchange":
        end = json_length(link.request.headers.get(JSON_LENGTH), body)
        limits = backend.settings.limits
        document = await read_json(body, limits, link.claim, end)
        is_image = partial(_is_image, backend.catalog, link.params["name"])
        reader = RequestReader(memoryview(body)[end:], limits, link.claim, is_image)
        return cls(backend, link, body, await reader.read(document))

    def __init__(
        self, backend: Backend, link: HttpLink, body: bytes, request: InferRequest
    ) -> None:
        self.message, self._request = body, request
        self._backend, self._link, self._limits = backend, link, backend.settings.limits
        # A reply with data in its JSON is written last, in `respond`. Others are in `reply`.
        self._document: dict[str, Any] | None = None
        self._binary: list[bytes | memoryview] = []

    def target_name(self) -> str:
        return self._link.params["name"]

    def request_id(self) -> str:
        return self._request.id

    def session(self) -> Session | None:
        return conventions.session_of(self._request.parameters)

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        request, backend = self._request, self._backend
        self._request = request._replace(inputs=[])  # Their JSON can outweigh their tensors.
        conventions.check_version(self._link.params.get("version", ""))
        target = backend.catalog.find(self.target_name())
        shared = RegionAccess(backend.regions, self._link.peer)
        inputs = decode_inputs(request.inputs, target.signature, request.counter, shared)
        self._outputs = RequestedOutputs(request.outputs, target, self._limits, shared)
        self._hints = dict(request.outputs)
        self._all_binary = field(request.parameters, "binary_data_output", bool, False)
        self._binary_by_name = {
            name: field(parameters, "binary_data", bool, self._all_binary)
            for name, parameters in request.outputs
        }
        attrs = conventions.attributes_of(request.parameters, target.signature)
        return inputs, attrs, self._outputs.slots()

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        if not self._all_binary and True not in self._binary_by_name.values():
            return {}
        flat = self._outputs.planned(outputs)
        if flat is None or not all(map(self._is_binary, flat)):
            return {}
        gaps = self._lay_out(flat)
        # The extension allows no padding between outputs, and a kernel needs aligned elements.
        return gaps if all(gap.flags.aligned for gap in gaps.values()) else {}

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        flat = self._outputs.computed(outputs)
        if all(map(self._is_binary, flat)):
            for name, gap in self._lay_out(flat).items():
                gap[...] = outputs[name].data
            return
        self._document, pieces = self._describe(flat)
        self._binary = [
            piece if isinstance(piece, bytes) else outputs[piece[0]].data.ravel().view("u1").data
            for piece in pieces
        ]

    def raw_inputs(self) -> Mapping[str, slice]:
        """No call is a repeat, since its path and headers say as much as its body."""
        return {}

    def seal(self, timings: Timings) -> bytes:
        return self.reply.message if self._document is None else b""

    async def respond(self, sealed: bytes) -> Response:
        body = sealed
        if self._document is not None:
            text = await write_json(self._document, self._limits, self._link.claim)
            self._json_size = sum(map(len, text))
            if self._json_size + sum(map(len, self._binary)) > self._limits.max_message_size:
                problem = "the reply would take too many bytes"
                raise self._limits.refusal("max_message_size", problem)
            body = await joined([*text, *self._binary])
        is_json = self._document is not None and not self._binary
        headers = {} if is_json else {JSON_LENGTH: str(self._json_size)}
        # Most clients accept several encodings unasked. One that names a single one wants it.
        encoding = self._link.request.headers.get("Accept-Encoding", "")
        if encoding in _WINDOW_BITS and len(body) >= _SMALLEST_COMPRESSED:
            self._link.claim(len(body))
            body = await asyncio.to_thread(zlib.compress, body, 1, _WINDOW_BITS[encoding])
            headers["Content-Encoding"] = encoding
        return Response(body, JSON if is_json else "application/octet-stream", headers)

    def _is_binary(self, output: FlatOutput) -> bool:
        """A LoD level travels as its tensor does, unless it is requested by its own name."""
        as_owner = self._binary_by_name.get(output.owner, self._all_binary)
        is_asked = self._binary_by_name.get(output.name, as_owner)
        return is_asked and output.name not in self._outputs.spans

    def _lay_out(self, outputs: Sequence[FlatOutput]) -> dict[str, Array]:
        document, pieces = self._describe(outputs)
        text = orjson.dumps(document)
        text += b" " * (-len(text) % _ALIGNMENT)
        self._json_size = len(text)
        self.reply = Reply(Layout([text, *pieces], self._limits.max_message_size))
        return self.reply.gaps()

    def _describe(self, outputs: Sequence[FlatOutput]) -> tuple[dict[str, Any], list[_Piece]]:
        """Returns the reply's JSON, and the binary data that follows it."""
        entries, pieces = [], []
        for output in outputs:
            name, _, spec, data = output
            datatype = conventions.DATATYPES[spec.dtype]
            entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": spec.shape}
            if self._is_binary(output):
                pieces.append(piece := output.raw())
                size = len(piece) if isinstance(piece, bytes) else spec.nbytes
                entry["parameters"] = {BINARY_SIZE: size}
            elif name in self._outputs.spans:
                entry["parameters"] = {REGION: self._outputs.spans[name].region}
            elif data is not None:
                entry |= self._in_json(name, spec.dtype, data.reshape(-1))
            entries.append(entry)
        document = {
            "model_name": self.target_name(),
            "model_version": conventions.VERSION,
            "id": self._request.id,
            "parameters": {"lodserve_version": self.version},
            "outputs": entries,
        }
        return document, pieces

    def _in_json(self, name: str, dtype: str, data: Array) -> dict[str, Any]:
        if dtype != "bytes":
            return {"data": data}
        if conventions.is_base64(self._hints.get(name, {})):
            return {"parameters": {"content_type": "base64"}, "data": data}
        try:
            texts = [payload.decoded_text(item, index) for index, item in enumerate(data)]
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"{name}: {error}, so JSON cannot hold it; request the output with "
                'the parameter "binary_data": true or "content_type": "base64"'
            ) from None
        return {"data": payload.from_values(texts, "string", data.shape)}


def _is_image(catalog: Catalog, model: str, name: str) -> bool:
    try:
        slot = conventions.part_named(name, catalog.find(model).signature.inputs, "input").slot
    except LodserveError:
        return False  # The request path reports this, and counts it.
    return conventions.takes_images(slot)
