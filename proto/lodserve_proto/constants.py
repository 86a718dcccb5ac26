"""The values on which the client and the server must agree."""

# A stream's window: how many of its frames, and how many bytes of them, may be unanswered at once.
STREAM_WINDOW_FRAMES = 32
STREAM_WINDOW_BYTES = 32 * 2**20
# A `latest` stream has a wider window, because most frames in it are dropped and hold no data.
STREAM_WINDOW_LATEST_FRAMES = 1024

# A busy server uses this trailer to say how many milliseconds a caller should wait before a retry.
RETRY_PUSHBACK_KEY = "grpc-retry-pushback-ms"

# This header names a call in the server's log and traces, which keep only so many characters of it.
REQUEST_ID_KEY = "x-request-id"
LONGEST_REQUEST_ID = 64

# Longer timeouts are cut to this one. A much longer one overflows gRPC's clock and expires at once.
LONGEST_TIMEOUT_SECONDS = 1e8
