"""Triton's extension for system shared memory: its calls, and the parameters of a tensor."""

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.regions import Regions, Span
from lodserve_server.transports.oip.conventions import Parameters

EXTENSION = "system_shared_memory"
REGION = "shared_memory_region"

_OFFSET = "shared_memory_offset"
_SIZE = "shared_memory_byte_size"


def span_of(parameters: Parameters) -> Span | None:
    """Where a tensor lies, if it is in shared memory."""
    if REGION not in parameters:
        if _SIZE in parameters or _OFFSET in parameters:
            raise InvalidArgumentError(f"{_SIZE} and {_OFFSET} need the parameter {REGION}")
        return None
    if not isinstance(region := parameters[REGION], str):
        raise InvalidArgumentError(f"the parameter {REGION} must be a string")
    offset = _integer(parameters, _OFFSET) if _OFFSET in parameters else 0
    return Span(region, offset, _integer(parameters, _SIZE))


def _integer(parameters: Parameters, name: str) -> int:
    given = parameters.get(name)
    if type(given) is not int:
        raise InvalidArgumentError(f"{REGION} needs an integer as the parameter {name}")
    return given


class SharedMemoryCalls:
    """A transport must pass each caller through `Regions.check_peer` first."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions

    def status(
        self, request: pb.SystemSharedMemoryStatusRequest
    ) -> pb.SystemSharedMemoryStatusResponse:
        return pb.SystemSharedMemoryStatusResponse(
            regions={
                region.name: pb.SystemSharedMemoryStatusResponse.RegionStatus(
                    name=region.name, key=region.key, offset=region.offset, byte_size=region.size
                )
                for region in self._regions.status(request.name)
            }
        )

    def register(
        self, request: pb.SystemSharedMemoryRegisterRequest
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def unregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._regions.unregister(request.name)
        return pb.SystemSharedMemoryUnregisterResponse()
