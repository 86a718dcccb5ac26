"""The settings of gRPC's core."""

from lodserve_server.admission import UNADMITTED_BYTES
from lodserve_server.settings import MIB, Settings


def grpc_options(settings: Settings) -> list[tuple[str, int]]:
    patience_ms = max(int(settings.client_timeout * 1000), 1000)
    return [
        ("grpc.max_receive_message_length", settings.max_message_size),
        # Otherwise a second server would silently share the port.
        ("grpc.so_reuseport", 0),
        # Clients ping to notice a dead box; by default gRPC hangs up on them for it.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        # A client that loses power sends no reset, and would keep its streams.
        ("grpc.keepalive_time_ms", 2 * patience_ms),
        ("grpc.http2.ping_timeout_ms", patience_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.server_handshake_timeout_ms", patience_ms),
        # By default, every call may send 4 MiB or more before it is admitted.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", UNADMITTED_BYTES),
        ("grpc.http2.max_frame_size", MIB),
    ]
