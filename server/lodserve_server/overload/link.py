"""What a transport gives the gate: one call's two directions, each of which a client can stall."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from lodserve_proto.errors import LodserveError
from lodserve_server.context import CallContext


class Link(Protocol):
    """One read and one write may be under way at a time."""

    @property
    def call(self) -> CallContext: ...

    @property
    def peer(self) -> str:
        """The client's address, such as ipv4:10.0.0.7:51234."""

    @property
    def interruption(self) -> LodserveError | None:
        """What `interrupt` ended the call with, if it did."""

    def read(self) -> Awaitable[bytes | None]:
        """The next message, or None once the client has sent everything."""

    def write(self, message: bytes) -> Awaitable[None]:
        """Sends one message of a stream."""

    def interrupt(self, error: LodserveError) -> Awaitable[None]:
        """Ends the call from outside its handler, and with it a read that is under way."""

    def after_reply(self, callback: Callable[[object], None]) -> None:
        """Calls back once the reply that the handler returns has left, or never will."""
