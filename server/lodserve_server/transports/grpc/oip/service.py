"""inference.GRPCInferenceService."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import TypeVar

from lodserve_kernels.plan import Target
from lodserve_proto import oip
from lodserve_proto.errors import LodserveError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.about import version
from lodserve_server.calls.liveness import Liveness
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.calls.watcher import PipelineState
from lodserve_server.transports.grpc.call_io import Context
from lodserve_server.transports.grpc.oip import models, shared_memory
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange, StreamInferExchange
from lodserve_server.transports.grpc.rpc import Method, query, unary
from lodserve_server.transports.grpc.streaming import Frame, Framing, frame_stream
from lodserve_server.transports.oip_conventions import VERSION, check_version

_EXTENSIONS = ("model_configuration", "model_repository", "parameters", "statistics")

_Exchange = TypeVar("_Exchange", bound=InferExchange)


class OipService:
    name = oip.SERVICE
    declaration = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

    def __init__(
        self,
        path: RequestPath,
        pipelines: Mapping[str, PipelineState],
        stopping: asyncio.Event,
        liveness: Liveness,
    ) -> None:
        self._path = path
        self._pipelines = pipelines
        self._stopping = stopping
        self._liveness = liveness
        self._version = version()

    def methods(self) -> dict[str, Method]:
        framing = Framing(self._frame, StreamInferExchange.failure)
        return {
            "ServerLive": query(pb.ServerLiveRequest, self._server_live),
            "ServerReady": query(pb.ServerReadyRequest, self._server_ready),
            "ModelReady": query(pb.ModelReadyRequest, self._model_ready),
            "ServerMetadata": query(pb.ServerMetadataRequest, self._server_metadata),
            "ModelMetadata": query(pb.ModelMetadataRequest, self._model_metadata),
            "ModelInfer": unary(self._infer),
            "ModelStreamInfer": frame_stream(self._path, self._stopping, framing),
            "ModelConfig": query(pb.ModelConfigRequest, self._model_config),
            "ModelStatistics": query(pb.ModelStatisticsRequest, self._model_statistics),
            "RepositoryIndex": query(pb.RepositoryIndexRequest, self._repository_index),
            **shared_memory.SharedMemoryCalls(self._path.regions).methods(),
        }

    def _infer(self, request: bytes, context: Context) -> Awaitable[bytes]:
        exchange = self._exchange(InferExchange, request, context)
        return self._path.serve(exchange, context.time_remaining(), context.invocation_metadata)

    def _frame(self, request: bytes, context: Context) -> Frame[StreamInferExchange]:
        return Frame(self._exchange(StreamInferExchange, request, context))

    def _exchange(self, kind: type[_Exchange], request: bytes, context: Context) -> _Exchange:
        shared = RegionAccess(self._path.regions, context.peer)
        return kind(request, self._path.catalog, self._path.settings.limits, shared)

    def _server_live(self, request: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=not self._liveness.stuck)

    def _server_ready(self, request: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=not (self._stopping.is_set() or self._liveness.stuck))

    def _model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        try:
            self._find(request.name, request.version)
        except LodserveError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=not self._stopping.is_set())

    def _server_metadata(self, request: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        optional = [shared_memory.EXTENSION] if self._path.settings.shared_memory else []
        return pb.ServerMetadataResponse(
            name="lodserve", version=self._version, extensions=[*_EXTENSIONS, *optional]
        )

    def _model_metadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        return models.metadata(self._find(request.name, request.version))

    def _model_config(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        target = self._find(request.name, request.version)
        return pb.ModelConfigResponse(config=models.config(target))

    def _model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        path = self._path
        targets = [self._find(request.name, request.version)] if request.name else path.catalog
        stats = [path.stats.of(target.signature.name) for target in targets]
        return pb.ModelStatisticsResponse(model_stats=map(models.statistics, stats))

    def _repository_index(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        ready = {target.signature.name for target in self._path.catalog}
        errors = {name: state.error for name, state in self._pipelines.items()}
        response = pb.RepositoryIndexResponse()
        for name in sorted(ready if request.ready else ready | errors.keys()):
            state = "READY" if name in ready else "UNAVAILABLE"
            response.models.add(name=name, version=VERSION, state=state, reason=errors.get(name))
        return response

    def _find(self, name: str, model_version: str) -> Target:
        target = self._path.catalog.find(name)
        try:
            check_version(model_version)
        except LodserveError as error:
            raise error.within(name) from None
        return target
