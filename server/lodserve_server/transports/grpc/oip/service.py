"""inference.GRPCInferenceService."""

from functools import partial
from typing import TypeVar

from lodserve_proto import oip
from lodserve_proto.errors import LodserveError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.about import version
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.catalog import Target
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.streams import Frame, Framing
from lodserve_server.transports.grpc.methods import Method, inference, inference_stream, query
from lodserve_server.transports.grpc.oip import models, shared_memory
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange, StreamInferExchange
from lodserve_server.transports.oip_conventions import VERSION, check_version

_EXTENSIONS = ("model_configuration", "model_repository", "parameters", "statistics")

_Exchange = TypeVar("_Exchange", bound=InferExchange)


class OipService:
    name = oip.SERVICE
    declaration = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._version = version()

    def methods(self) -> dict[str, Method]:
        backend, gate = self._backend, self._backend.gate
        framing = Framing(self._frame, StreamInferExchange.failure)
        return {
            "ServerLive": query(gate, pb.ServerLiveRequest, self._server_live),
            "ServerReady": query(gate, pb.ServerReadyRequest, self._server_ready),
            "ModelReady": query(gate, pb.ModelReadyRequest, self._model_ready),
            "ServerMetadata": query(gate, pb.ServerMetadataRequest, self._server_metadata),
            "ModelMetadata": query(gate, pb.ModelMetadataRequest, self._model_metadata),
            "ModelInfer": inference(backend.path, partial(self._exchange, InferExchange)),
            "ModelStreamInfer": inference_stream(backend.streams, framing),
            "ModelConfig": query(gate, pb.ModelConfigRequest, self._model_config),
            "ModelStatistics": query(gate, pb.ModelStatisticsRequest, self._model_statistics),
            "RepositoryIndex": query(gate, pb.RepositoryIndexRequest, self._repository_index),
            **shared_memory.SharedMemoryCalls(backend.regions).methods(gate),
        }

    def _frame(self, request: bytes, peer: str) -> Frame[StreamInferExchange]:
        return Frame(self._exchange(StreamInferExchange, request, peer))

    def _exchange(self, kind: type[_Exchange], request: bytes, peer: str) -> _Exchange:
        backend = self._backend
        shared = RegionAccess(backend.regions, peer)
        return kind(request, backend.catalog, backend.settings.limits, shared)

    def _server_live(self, request: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=not self._backend.liveness.stuck)

    def _server_ready(self, request: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(
            ready=not (self._backend.stopping.is_set() or self._backend.liveness.stuck)
        )

    def _model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        try:
            self._find(request.name, request.version)
        except LodserveError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=not self._backend.stopping.is_set())

    def _server_metadata(self, request: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        optional = [shared_memory.EXTENSION] if self._backend.settings.shared_memory else []
        return pb.ServerMetadataResponse(
            name="lodserve", version=self._version, extensions=[*_EXTENSIONS, *optional]
        )

    def _model_metadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        return models.metadata(self._find(request.name, request.version))

    def _model_config(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        target = self._find(request.name, request.version)
        return pb.ModelConfigResponse(config=models.config(target))

    def _model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        backend = self._backend
        targets = [self._find(request.name, request.version)] if request.name else backend.catalog
        stats = [backend.stats.of(target.signature.name) for target in targets]
        return pb.ModelStatisticsResponse(model_stats=map(models.statistics, stats))

    def _repository_index(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        ready = {target.signature.name for target in self._backend.catalog}
        errors = {name: state.error for name, state in self._backend.pipelines.items()}
        response = pb.RepositoryIndexResponse()
        for name in sorted(ready if request.ready else ready | errors.keys()):
            state = "READY" if name in ready else "UNAVAILABLE"
            response.models.add(name=name, version=VERSION, state=state, reason=errors.get(name))
        return response

    def _find(self, name: str, model_version: str) -> Target:
        target = self._backend.catalog.find(name)
        try:
            check_version(model_version)
        except LodserveError as error:
            raise error.within(name) from None
        return target
