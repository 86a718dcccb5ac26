"""Triton's extension for system shared memory: its calls, and the parameters of a tensor."""

from collections.abc import Mapping

from google.protobuf.message import Message

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.regions import Regions, Span
from lodserve_server.overload.gate import Gate
from lodserve_server.transports.grpc.methods import Method, query

EXTENSION = "system_shared_memory"
REGION = "shared_memory_region"

_OFFSET = "shared_memory_offset"
_SIZE = "shared_memory_byte_size"


def span_of(parameters: Mapping[str, pb.InferParameter]) -> Span | None:
    """Where a tensor lies, if it is in shared memory."""
    if REGION not in parameters:
        if _SIZE in parameters or _OFFSET in parameters:
            raise InvalidArgumentError(f"{_SIZE} and {_OFFSET} need the parameter {REGION}")
        return None
    if not parameters[REGION].HasField("string_param"):
        raise InvalidArgumentError(f"the parameter {REGION} must be a string")
    offset = _integer(parameters, _OFFSET) if _OFFSET in parameters else 0
    return Span(parameters[REGION].string_param, offset, _integer(parameters, _SIZE))


def _integer(parameters: Mapping[str, pb.InferParameter], name: str) -> int:
    given = parameters.get(name)
    if given is None or not (given.HasField("int64_param") or given.HasField("uint64_param")):
        raise InvalidArgumentError(f"{REGION} needs an integer as the parameter {name}")
    return given.int64_param or given.uint64_param


class SharedMemoryCalls:
    def __init__(self, regions: Regions) -> None:
        self._regions = regions

    def methods(self, gate: Gate) -> dict[str, Method]:
        local = self._regions.check_peer
        return {
            "SystemSharedMemoryStatus": query(
                gate, pb.SystemSharedMemoryStatusRequest, self._status, local
            ),
            "SystemSharedMemoryRegister": query(
                gate, pb.SystemSharedMemoryRegisterRequest, self._register, local
            ),
            "SystemSharedMemoryUnregister": query(
                gate, pb.SystemSharedMemoryUnregisterRequest, self._unregister, local
            ),
            "CudaSharedMemoryUnregister": query(
                gate,
                pb.CudaSharedMemoryUnregisterRequest,
                lambda _: pb.CudaSharedMemoryUnregisterResponse(),
            ),
        }

    def _status(self, request: pb.SystemSharedMemoryStatusRequest) -> Message:
        return pb.SystemSharedMemoryStatusResponse(
            regions={
                region.name: pb.SystemSharedMemoryStatusResponse.RegionStatus(
                    name=region.name, key=region.key, offset=region.offset, byte_size=region.size
                )
                for region in self._regions.status(request.name)
            }
        )

    def _register(self, request: pb.SystemSharedMemoryRegisterRequest) -> Message:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def _unregister(self, request: pb.SystemSharedMemoryUnregisterRequest) -> Message:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()
