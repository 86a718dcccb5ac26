"""The load generators. Each makes `calls` calls, proves that all succeeded, and gives seconds."""

import re
import shutil
import time

from bench.gaps import Unavailable
from bench.row import Disagreement
from support.h2load import PREFIX, post_with_h2load, run_h2load
from support.raw import RawConnection
from support.server import PATIENCE_SECONDS


def need_h2load():
    if not shutil.which("h2load"):
        raise Unavailable("it needs h2load, from the package nghttp2-client")


def h2load(address, path, request, reply, in_flight, calls, flags=()):
    """h2load counts a gRPC error as a success. An error has no body, so the bytes tell."""
    flags = [f"-n{calls}", f"-m{in_flight}", *flags]
    output = run_h2load(address, path, request, flags, PATIENCE_SECONDS)
    received = int(re.search(r"\((\d+)\) data", output)[1])
    if round(received / (PREFIX.size + len(reply))) != calls:
        raise Disagreement(f"{received} bytes are not {calls} replies of {len(reply)}:\n{output}")
    return _seconds(output, calls)


def posts(url, path, body, headers, in_flight, calls):
    """HTTP/1.1 needs a connection for each call in flight."""
    flags = [f"-n{calls}", f"-c{in_flight}"]
    output = post_with_h2load(url + path, body, headers, flags, PATIENCE_SECONDS)
    if f"status codes: {calls} 2xx" not in output:
        raise Disagreement(f"not all of {calls} calls succeeded:\n{output}")
    return _seconds(output, calls)


def _seconds(report, calls):
    return calls / float(re.search(r"finished in \S+ ([\d.]+) req/s", report)[1])


def stream(address, path, request, reply, in_flight, calls):
    """Raw HTTP/2, as a gRPC library would cost about as much as the server."""
    with Stream(address, path) as connection:
        start = time.perf_counter()
        for index in range(calls + in_flight):
            if index >= in_flight and connection.read() != reply:
                raise Disagreement(f"reply {index - in_flight} differs from the checked one")
            if index < calls:
                connection.write(request)
        return time.perf_counter() - start


class Stream(RawConnection):
    def __init__(self, address, path):
        self._unread = bytearray()
        super().__init__(address)
        self._stream = self.open(path)
        self.make_room(self._stream, 1 << 30)

    def write(self, message):
        self.send(self._stream, message)

    def read(self):
        unread = self._unread
        while len(unread) < (end := PREFIX.size + int.from_bytes(unread[1 : PREFIX.size])):
            if self.ended:
                raise Disagreement("the stream ended early")
            self._receive()
        message = bytes(unread[PREFIX.size : end])
        del unread[:end]
        return message

    def on_data(self, payload):
        self._unread += payload

    def __exit__(self, kind, *exception):
        if not kind:  # After a stream that was cut off, Triton is slow to stop.
            self.finish(self._stream)
        super().__exit__()
