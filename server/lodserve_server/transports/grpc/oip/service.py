"""inference.GRPCInferenceService."""

from functools import partial
from typing import TypeVar

from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.streams import Frame, Framing
from lodserve_server.transports.grpc.methods import Method, inference, inference_stream, query
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange, StreamInferExchange
from lodserve_server.transports.oip.queries import Queries
from lodserve_server.transports.oip.shared_memory import SharedMemoryCalls

_Exchange = TypeVar("_Exchange", bound=InferExchange)


class OipService:
    name = oip.SERVICE
    declaration = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def methods(self) -> dict[str, Method]:
        backend, gate = self._backend, self._backend.gate
        queries, regions = Queries(backend), SharedMemoryCalls(backend.regions)
        local = backend.regions.check_peer
        framing = Framing(self._frame, StreamInferExchange.failure)
        return {
            "ServerLive": query(gate, pb.ServerLiveRequest, queries.server_live),
            "ServerReady": query(gate, pb.ServerReadyRequest, queries.server_ready),
            "ModelReady": query(gate, pb.ModelReadyRequest, queries.model_ready),
            "ServerMetadata": query(gate, pb.ServerMetadataRequest, queries.server_metadata),
            "ModelMetadata": query(gate, pb.ModelMetadataRequest, queries.model_metadata),
            "ModelInfer": inference(backend.path, partial(self._exchange, InferExchange)),
            "ModelStreamInfer": inference_stream(backend.streams, framing),
            "ModelConfig": query(gate, pb.ModelConfigRequest, queries.model_config),
            "ModelStatistics": query(gate, pb.ModelStatisticsRequest, queries.model_statistics),
            "RepositoryIndex": query(gate, pb.RepositoryIndexRequest, queries.repository_index),
            "SystemSharedMemoryStatus": query(
                gate, pb.SystemSharedMemoryStatusRequest, regions.status, local
            ),
            "SystemSharedMemoryRegister": query(
                gate, pb.SystemSharedMemoryRegisterRequest, regions.register, local
            ),
            "SystemSharedMemoryUnregister": query(
                gate, pb.SystemSharedMemoryUnregisterRequest, regions.unregister, local
            ),
            "CudaSharedMemoryUnregister": query(
                gate,
                pb.CudaSharedMemoryUnregisterRequest,
                lambda _: pb.CudaSharedMemoryUnregisterResponse(),
            ),
        }

    def _frame(self, request: bytes, peer: str) -> Frame[StreamInferExchange]:
        return Frame(self._exchange(StreamInferExchange, request, peer))

    def _exchange(self, kind: type[_Exchange], request: bytes, peer: str) -> _Exchange:
        backend = self._backend
        shared = RegionAccess(backend.regions, peer)
        return kind(request, backend.catalog, backend.settings.limits, shared)
