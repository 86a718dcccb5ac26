"""The calls of the Open Inference Protocol that keep the regions of shared memory."""

from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from lodserve_proto import codec
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.regions import Regions
from lodserve_server.services.rpc import Context, Method, unary

_Request = TypeVar("_Request", bound=Message)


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
