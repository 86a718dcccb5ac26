"""The settings of gRPC's core."""

from lodserve_server.machine.sensors import memory_limit
from lodserve_server.settings import MIB, Settings

# The calls that may wait in gRPC before the event loop has seen them. It cancels further ones.
_USUAL_BACKLOG = 1024
# How much of its request each may send meanwhile. A longer request takes one more round trip.
_LEAST_WINDOW, _MOST_WINDOW = MIB // 16, MIB // 4


def grpc_options(settings: Settings) -> list[tuple[str, int]]:
    patience_ms = max(int(settings.client_timeout * 1000), 1000)
    # Nothing of ours can shed the backlog, so it must fit in memory even when full.
    room, backlog = memory_limit() // 8, max(_USUAL_BACKLOG, settings.max_queue)
    window = min(max(room // backlog, _LEAST_WINDOW), _MOST_WINDOW)
    backlog = min(backlog, room // window)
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
        ("grpc.http2.lookahead_bytes", window),
        ("grpc.http2.max_frame_size", MIB),
        *backlog_options(backlog),
    ]


def backlog_options(calls: int) -> list[tuple[str, int]]:
    """Between two different limits, gRPC would turn calls away at random."""
    return [
        ("grpc.server.max_pending_requests", calls),
        ("grpc.server.max_pending_requests_hard_limit", calls),
    ]
