"""The routes under /v2."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from google.protobuf.message import Message

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.backend import Backend
from lodserve_server.json_tensors import parse_json
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.oip.infer_exchange import InferExchange
from lodserve_server.transports.http.oip.request import field
from lodserve_server.transports.http.responses import Response, json_response
from lodserve_server.transports.http.routes import Route, Routes, inference, query
from lodserve_server.transports.oip.queries import Queries
from lodserve_server.transports.oip.shared_memory import SharedMemoryCalls

_MODELS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_REGIONS = ("/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{name}")


def routes(backend: Backend) -> Routes:
    service, gate = _Service(backend), backend.gate

    def get(method: Callable[[HttpLink, bytes], object]) -> Route:
        return query(gate, lambda link, body: json_response(method(link, body)))

    infer = inference(backend.path, partial(InferExchange.read, backend))
    table = {f"POST {model}/infer": infer for model in _MODELS}
    table |= {
        # Like gRPC's health service, these two need no token.
        "GET /v2/health/live": query(gate, service.live, is_open=True),
        "GET /v2/health/ready": query(gate, service.ready, is_open=True),
        "GET /v2": get(service.server_metadata),
        "GET /v2/": get(service.server_metadata),
        "GET /v2/models": get(service.names),
        "GET /v2/models/stats": get(service.statistics),
        "POST /v2/repository/index": get(service.index),
        "POST /v2/repository/models/{name}/load": get(_refuse_loading),
        "POST /v2/repository/models/{name}/unload": get(_refuse_loading),
        "POST /v2/systemsharedmemory/region/{name}/register": get(service.register),
        "POST /v2/cudasharedmemory/unregister": get(lambda link, body: {}),
    }
    for model in _MODELS:
        table[f"GET {model}"] = get(service.model_metadata)
        table[f"GET {model}/ready"] = query(gate, service.model_ready)
        table[f"GET {model}/config"] = get(service.config)
        table[f"GET {model}/stats"] = get(service.statistics)
    for regions in _REGIONS:
        table[f"GET {regions}/status"] = get(service.regions)
        table[f"POST {regions}/unregister"] = get(service.unregister)
    return table


class _Service:
    """Asks what the gRPC form asks. The path's parts are named as its requests' fields are."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queries = Queries(backend)
        self._shared = SharedMemoryCalls(backend.regions)

    def live(self, link: HttpLink, body: bytes) -> Response:
        return _verdict("live", self._queries.server_live(pb.ServerLiveRequest()).live)

    def ready(self, link: HttpLink, body: bytes) -> Response:
        return _verdict("ready", self._queries.server_ready(pb.ServerReadyRequest()).ready)

    def model_ready(self, link: HttpLink, body: bytes) -> Response:
        request = pb.ModelReadyRequest(**link.params)
        self._queries.find(request.name, request.version)  # Its error says why not.
        return _verdict("ready", self._queries.model_ready(request).ready, name=request.name)

    def server_metadata(self, link: HttpLink, body: bytes) -> object:
        return _as_json(self._queries.server_metadata(pb.ServerMetadataRequest()))

    def names(self, link: HttpLink, body: bytes) -> object:
        return {"models": [target.signature.name for target in self._backend.catalog]}

    def model_metadata(self, link: HttpLink, body: bytes) -> object:
        return _as_json(self._queries.model_metadata(pb.ModelMetadataRequest(**link.params)))

    def config(self, link: HttpLink, body: bytes) -> object:
        return _as_json(self._queries.model_config(pb.ModelConfigRequest(**link.params)).config)

    def statistics(self, link: HttpLink, body: bytes) -> object:
        return _as_json(self._queries.model_statistics(pb.ModelStatisticsRequest(**link.params)))

    def index(self, link: HttpLink, body: bytes) -> object:
        only_ready = field(parse_json(body or b"{}"), "ready", bool, False)
        index = self._queries.repository_index(pb.RepositoryIndexRequest(ready=only_ready))
        return [_as_json(model) for model in index.models]

    def regions(self, link: HttpLink, body: bytes) -> object:
        self._backend.regions.check_peer(link.peer)
        status = self._shared.status(pb.SystemSharedMemoryStatusRequest(**link.params))
        return [_as_json(status.regions[name]) for name in sorted(status.regions)]

    def register(self, link: HttpLink, body: bytes) -> object:
        self._backend.regions.check_peer(link.peer)
        given = parse_json(body)
        key, size = field(given, "key", str), field(given, "byte_size", int)
        offset = field(given, "offset", int, 0)
        try:
            request = pb.SystemSharedMemoryRegisterRequest(
                name=link.params["name"], key=key, offset=offset, byte_size=size
            )
        except ValueError:
            raise InvalidArgumentError(
                "key must be valid Unicode, and offset and byte_size unsigned 64-bit integers"
            ) from None
        return _as_json(self._shared.register(request))

    def unregister(self, link: HttpLink, body: bytes) -> object:
        self._backend.regions.check_peer(link.peer)
        request = pb.SystemSharedMemoryUnregisterRequest(**link.params)
        return _as_json(self._shared.unregister(request))


def _verdict(key: str, holds: bool, **fields: str) -> Response:
    """Triton's client reads the status, and KServe's the body."""
    return json_response({**fields, key: holds}, 200 if holds else 503)


def _refuse_loading(link: HttpLink, body: bytes) -> NoReturn:
    raise InvalidArgumentError(
        "a call cannot load or unload a model; add, change or remove its folder under --pipelines"
    )


def _as_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would quote 64-bit integers and leave out zeros, unlike Triton's."""
    members: dict[str, Any] = {}
    for declared in message.DESCRIPTOR.fields:
        value, kind = getattr(message, declared.name), declared.message_type
        if kind and kind.GetOptions().map_entry:
            value = {key: _as_json(value[key]) for key in sorted(value)}
        elif declared.enum_type:
            value = declared.enum_type.values_by_number[value].name
        elif isinstance(value, Message):
            value = _as_json(value)
        elif not isinstance(value, str | int):
            value = [_as_json(item) if kind else item for item in value]
        members[declared.name] = value
    return members
