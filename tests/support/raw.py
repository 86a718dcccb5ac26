"""Just enough HTTP/2 to be a client that stalls, which no gRPC library will agree to be."""

import socket
import struct

from support.server import PATIENCE_SECONDS

RUN = "/lodserve.v1.InferenceService/Run"
RUN_STREAM = "/lodserve.v1.InferenceService/RunStream"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4
_DEFAULT_WINDOW, _FRAME_SIZE = 65535, 16384


class RawConnection:
    """It answers pings while it waits, and has room for 64 KiB of replies until it makes more."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self._socket.makefile("rb")
        self._initial_window = None
        self._windows = {0: _DEFAULT_WINDOW}
        self.ended = set()
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(_SETTINGS, 0, 0)
        while self._initial_window is None:
            self._receive()

    def open(self, path):
        stream = 2 * len(self._windows) - 1
        self._windows[stream] = self._initial_window
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "box"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items())
        self._send(_HEADERS, _END_HEADERS, stream, block.encode())
        return stream

    def send(self, stream, message, *, declared=None):
        """Sends a message, or the start of one of `declared` bytes, unless the call ends first."""
        rest = memoryview(struct.pack(">BI", 0, declared or len(message)) + message)
        while rest and stream not in self.ended:
            size = min(len(rest), _FRAME_SIZE, self._windows[0], self._windows[stream])
            if size <= 0:
                self._receive()
                continue
            self._send(_DATA, 0, stream, rest[:size])
            rest = rest[size:]
            self._windows[0] -= size
            self._windows[stream] -= size

    def finish(self, stream):
        self._send(_DATA, _END_STREAM, stream)
        self.wait_for_end([stream])

    def make_room(self, stream, size):
        for window in (0, stream):
            self._send(_WINDOW_UPDATE, 0, window, size.to_bytes(4))

    def on_data(self, payload):
        """For a subclass that wants the replies."""

    def wait_for_end(self, streams):
        while not self.ended.issuperset(streams):
            self._receive()

    def _send(self, kind, flags, stream, payload=b""):
        header = struct.pack(">IBBI", len(payload), kind, flags, stream)[1:]
        self._socket.sendall(header + payload)

    def _receive(self):
        if len(header := self._file.read(9)) < 9:
            raise ConnectionResetError
        size, kind, flags, stream = struct.unpack(">IBBI", b"\0" + header)
        payload = self._file.read(size)
        if kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._send(kind, _ACK, 0, payload if kind == _PING else b"")
        if kind == _SETTINGS and self._initial_window is None:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._initial_window = settings.get(_INITIAL_WINDOW_SIZE, _DEFAULT_WINDOW)
        elif kind == _DATA:
            self.on_data(payload)
        elif kind == _WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == _RESET or (kind == _HEADERS and flags & _END_STREAM):
            self.ended.add(stream)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()
        self._socket.close()
