"""Triton's extension for system shared memory: its calls, and the parameters of a tensor."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.regions import Regions, Span
from lodserve_server.transports.grpc.call_io import Context
from lodserve_server.transports.grpc.rpc import Method, query, unary

EXTENSION = "system_shared_memory"
REGION = "shared_memory_region"

_OFFSET = "shared_memory_offset"
_SIZE = "shared_memory_byte_size"

_Request = TypeVar("_Request", bound=Message)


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

    def methods(self) -> dict[str, Method]:
        return {
            "SystemSharedMemoryStatus": self._local(
                pb.SystemSharedMemoryStatusRequest, self._status
            ),
            "SystemSharedMemoryRegister": self._local(
                pb.SystemSharedMemoryRegisterRequest, self._register
            ),
            "SystemSharedMemoryUnregister": self._local(
                pb.SystemSharedMemoryUnregisterRequest, self._unregister
            ),
            "CudaSharedMemoryUnregister": query(
                pb.CudaSharedMemoryUnregisterRequest,
                lambda _: pb.CudaSharedMemoryUnregisterResponse(),
            ),
        }

    def _local(self, request_type: type[_Request], method: Callable[[_Request], Message]) -> Method:
        async def answer(request: bytes, context: Context) -> bytes:
            self._regions.check_peer(context.peer())
            return method(codec.parse(request_type, request)).SerializeToString()

        return unary(answer)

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
