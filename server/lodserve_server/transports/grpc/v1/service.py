"""lodserve.v1.InferenceService."""

from lodserve_proto import codec
from lodserve_proto.constants import LONGEST_TIMEOUT_SECONDS
from lodserve_proto.errors import LodserveError
from lodserve_proto.v1 import inference_pb2 as pb
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.calls.streams import Frame, Framing
from lodserve_server.transports.describe import describe
from lodserve_server.transports.grpc.methods import Method, inference, inference_stream, query
from lodserve_server.transports.grpc.screening import field_mask, peek
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
from lodserve_server.transports.status import Status

_FRAME_OPTIONS = field_mask(
    pb.RunStreamRequest, "timeout_seconds", "latest", "wants_receipt", "skipped"
)
_DROPPED = pb.RunStreamResponse(dropped=True).SerializeToString()
_RECEIPT = pb.RunStreamResponse(receipt=True).SerializeToString()


class InferenceService:
    name = codec.SERVICE

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._limits = backend.settings.limits

    def methods(self) -> dict[str, Method]:
        gate, status = self._backend.gate, Status(self._backend)
        return {
            "Run": inference(self._backend.path, self._exchange),
            "RunStream": inference_stream(self._backend.streams, Framing(self._frame, _failure)),
            "ListTargets": query(gate, pb.ListTargetsRequest, self._list_targets),
            "Describe": query(gate, pb.DescribeRequest, self._describe),
            "Status": query(gate, pb.StatusRequest, lambda request: status.now()),
        }

    def _exchange(self, message: bytes, peer: str) -> RunExchange:
        return RunExchange(message, self._limits, RegionAccess(self._backend.regions, peer))

    def _frame(self, message: bytes, peer: str) -> Frame[RunExchange]:
        exchange = self._exchange(message, peer)
        try:
            request = peek(pb.RunStreamRequest, message, _FRAME_OPTIONS, self._limits)
        except LodserveError:
            return Frame(exchange)
        seconds = request.timeout_seconds
        return Frame(
            exchange,
            timeout=seconds if 0 < seconds < LONGEST_TIMEOUT_SECONDS else None,
            if_dropped=_DROPPED if request.latest else None,
            receipt=_RECEIPT if request.wants_receipt else None,
            skipped=request.skipped,
        )

    def _list_targets(self, request: pb.ListTargetsRequest) -> pb.ListTargetsResponse:
        return pb.ListTargetsResponse(
            targets=[describe(t.kind, t.signature) for t in self._backend.catalog]
        )

    def _describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        target = self._backend.catalog.find(request.target)
        return pb.DescribeResponse(target=describe(target.kind, target.signature))


def _failure(exchange: RunExchange, error: LodserveError) -> bytes:
    # Clients of 0.1.0 take a frame's error for an internal one if they do not know its reason.
    reason = error.reason if error.code == "RESOURCE_EXHAUSTED" else ""
    failure = pb.FrameError(code=error.code, reason=reason, message=str(error))
    return pb.RunStreamResponse(error=failure).SerializeToString()
