"""One call to /v1/run, and its reply in JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from time import perf_counter
from typing import Any, Self

from lodserve_kernels.plan import Output
from lodserve_kernels.signature import Signature
from lodserve_proto.codec import Timings
from lodserve_proto.detections import Detections, detections_json, read_detections
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, LodserveError, TooLargeError
from lodserve_proto.tensor import Tensor
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.reply import Reply
from lodserve_server.transports.counting import screen_reply
from lodserve_server.transports.http.json_writing import joined_with, write_json
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.responses import Response
from lodserve_server.transports.http.v1.arguments import ArgumentReader, Arguments, slots_of
from lodserve_server.transports.http.v1.tensors import takes_images

_ROWS_AT_ONCE = 32


class RunExchange:
    """Implements `HttpExchange`. It has no `reply`, since `respond` writes the JSON."""

    version: str
    step_seconds: Mapping[str, float]
    reply: Reply
    _arguments: Arguments

    def __init__(self, backend: Backend, link: HttpLink, body: bytes) -> None:
        self.message = body
        self._link, self._limits = link, backend.settings.limits
        self._target = backend.catalog.find(self.target_name())
        self._failures: list[LodserveError] = []

    @classmethod
    async def read(cls, backend: Backend, link: HttpLink, body: bytes) -> Self:
        exchange = cls(backend, link, body)
        try:
            exchange._arguments = await exchange._read_arguments(exchange._target.signature)
        except (InvalidArgumentError, TooLargeError) as error:
            # `decode` raises it, so that the request path counts it under its target.
            exchange._failures.append(type(error)(str(error)))
        return exchange

    def target_name(self) -> str:
        return self._link.params["name"]

    def session(self) -> None:
        """Only a header names one."""

    def request_id(self) -> str:
        return ""

    def decode(self) -> Arguments:
        if self._failures:
            raise self._failures.pop()
        return self._arguments

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        screen_reply(outputs, self._limits, as_lists=True)
        return {}

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        self.reserve({name: Output.of(tensor) for name, tensor in outputs.items()})
        self._outputs = outputs

    def raw_inputs(self) -> Mapping[str, slice]:
        return {}

    def seal(self, timings: Timings) -> bytes:
        self._timings = timings
        return b""

    async def respond(self, sealed: bytes) -> Response:
        began, timings = perf_counter(), self._timings
        self._link.claim(sum(tensor.data.nbytes for tensor in self._outputs.values()))
        pieces = await write_json(self._document(), self._limits, self._link.claim)
        timings = timings._replace(encode=timings.encode + perf_counter() - began)
        ending = {"timings": timings._asdict(), "step_timings": dict(self.step_seconds)}
        return Response(await joined_with(pieces, ending))

    async def _read_arguments(self, signature: Signature) -> Arguments:
        return await ArgumentReader(self._link, signature, self._limits).read(self.message)

    def _document(self) -> dict[str, Any]:
        outputs = {
            name: {
                "dtype": dtype_name(tensor.data),
                "shape": tensor.data.shape,
                "lod": tensor.lod,
                "data": tensor.data,
            }
            for name, tensor in self._outputs.items()
        }
        document: dict[str, Any] = {"version": self.version, "outputs": outputs}
        if (images := self._detections()) is not None:
            document["detections"] = map(detection_rows, images)
        return document

    def _detections(self) -> list[Detections] | None:
        """Six columns alone do not make a detector: its pipeline takes images, or gives labels."""
        outputs = self._outputs
        if self._target.kind != "pipeline" or "Out" not in outputs:
            return None
        lod, slots = outputs["Out"].lod, slots_of(self._target.signature).values()
        if not ("Labels" in outputs or (lod and any(map(takes_images, slots)))):
            return None
        if lod and len(lod[-1]) > self._limits.max_tensors + 1:
            return None  # Splitting so many would hold up the event loop.
        try:
            return read_detections(outputs)
        except InvalidArgumentError:
            return None


def detection_rows(found: Detections) -> Iterator[dict[str, Any]]:
    """The items of `detections_json`, made a few at a time."""
    columns = {
        field.name: column
        for field in fields(found)
        if field.name != "image_size" and (column := getattr(found, field.name)) is not None
    }
    for at in range(0, len(found), _ROWS_AT_ONCE):
        some = {name: column[at : at + _ROWS_AT_ONCE] for name, column in columns.items()}
        yield from detections_json(replace(found, **some))
