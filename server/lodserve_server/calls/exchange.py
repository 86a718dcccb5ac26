"""What a transport gives the request path."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from lodserve_kernels.plan import Output
from lodserve_proto.attributes import Attribute
from lodserve_proto.codec import Timings
from lodserve_proto.dtypes import Array
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.calls.reply import Reply
from lodserve_server.context import Session

# Counts so many more bytes against the call's ticket, or refuses the call.
Claim: TypeAlias = Callable[[int], None]


class Exchange(Protocol):
    """One request and its reply, in a transport's own format.

    Methods are called in order, and `reserve` or `encode` sets `reply`. For a request that repeats
    an earlier one (see repeats.py), the path sets `reply` itself and calls only `seal`.
    """

    message: bytes
    version: str  # The path sets the target's, before `decode`. It is part of the reply's layout.
    # The path sets a pipeline's seconds by step, in order, before `encode`. An operator has none.
    step_seconds: Mapping[str, float]
    reply: Reply

    def target_name(self) -> str: ...

    def session(self) -> Session | None:
        """The session that the message itself names. Only a target that keeps state asks."""

    def request_id(self) -> str:
        """The id that the message itself gives, or "". Only a call that is logged or traced asks.

        It may ask at any point, even if `decode` has failed or was skipped.
        """

    def decode(self) -> tuple[Tensors, dict[str, Attribute], Sequence[str]]:
        """The inputs, the attributes, and the outputs asked for."""

    def reserve(self, outputs: Mapping[str, Output]) -> Mapping[str, Array]:
        """Offers buffers inside the reply. Skipped if the outputs' sizes depend on the data."""

    def encode(self, outputs: Mapping[str, Tensor]) -> None:
        """Skipped if `reserve` gave buffers."""

    def raw_inputs(self) -> Mapping[str, slice]:
        """Where each input's raw data lies in `message`. With none, the call is never repeated."""

    def seal(self, timings: Timings) -> bytes: ...


class Conversion(Protocol):
    """A unary call's work on a text format, which takes too long to do without yielding.

    The call's ticket holds the message meanwhile, and the time is not the client's.
    """

    async def parse(self, message: bytes, claim: Claim) -> None:
        """Called before the exchange is asked for. `claim` serves `render` too."""

    async def render(self, sealed: bytes) -> bytes:
        """Turns what `seal` returned into the reply."""
