"""The settings of gRPC's core."""

from lodserve_server.machine.sensors import memory_limit
from lodserve_server.settings import MIB, Settings

# This many calls may wait inside gRPC before the event loop sees them. gRPC cancels further ones.
_DEFAULT_BACKLOG = 1024
# The window is how much of its request a waiting call may send. A longer request takes one more
# round trip.
_MIN_WINDOW, _MAX_WINDOW = MIB // 16, MIB // 4


def grpc_options(settings: Settings) -> list[tuple[str, int]]:
    timeout_ms = max(int(settings.client_timeout * 1000), 1000)
    # The server cannot shed calls from the backlog, so a full backlog must fit in memory.
    room, backlog = memory_limit() // 8, max(_DEFAULT_BACKLOG, settings.max_queue)
    window = min(max(room // backlog, _MIN_WINDOW), _MAX_WINDOW)
    backlog = min(backlog, room // window)
    return [
        ("grpc.max_receive_message_length", settings.max_message_size),
        # With SO_REUSEPORT, a second server would silently share the port.
        ("grpc.so_reuseport", 0),
        # Clients ping to detect a dead server. By default, gRPC disconnects them for that.
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        # The server pings too, since a client that loses power would otherwise keep its streams.
        ("grpc.keepalive_time_ms", 2 * timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.server_handshake_timeout_ms", timeout_ms),
        # A fixed window bounds uploads. By default, a call may send 4 MiB or more before admission.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", window),
        ("grpc.http2.max_frame_size", MIB),
        *backlog_options(backlog),
    ]


def backlog_options(calls: int) -> list[tuple[str, int]]:
    """Sets the soft and the hard limit alike, as gRPC refuses calls at random between the two."""
    return [
        ("grpc.server.max_pending_requests", calls),
        ("grpc.server.max_pending_requests_hard_limit", calls),
    ]
