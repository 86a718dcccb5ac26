"""The kinds of route.

A module of routes has a function `routes(backend) -> Routes`, which server.py lists. Its keys are a
method and a path's template, such as "POST /v1/run/{name}". A `{part}` matches one segment, and
reaches the route decoded, in `link.params`. A route for GET answers HEAD too.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from lodserve_server.calls.exchange import Claim, Exchange
from lodserve_server.calls.request_path import RequestPath
from lodserve_server.overload.gate import Gate
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.responses import Response

_QUERY_LIMIT = 1 << 20, "the limit of this route"


class Route(NamedTuple):
    answer: Callable[[HttpLink], Awaitable[Response]]
    is_open: bool  # An open route needs no token.
    error_fields: Mapping[str, object]  # Its errors have these beside "error" and "code".
    token_field: str = ""  # The field of a form that may hold the token.


Routes: TypeAlias = Mapping[str, Route]


class HttpExchange(Exchange, Protocol):
    async def respond(self, sealed: bytes) -> Response:
        """Makes the response from what `seal` returned. Long work here must yield to the loop."""


ExchangeFactory: TypeAlias = Callable[[HttpLink, bytes], Awaitable[HttpExchange]]


class _Conversion:
    """Implements `Conversion` with a route's exchange."""

    __slots__ = ("_exchange", "_exchange_for", "_link", "response")

    def __init__(self, link: HttpLink, exchange_for: ExchangeFactory) -> None:
        self._link = link
        self._exchange_for = exchange_for

    async def parse(self, message: bytes, claim: Claim) -> None:
        self._link.claim = claim
        self._exchange = await self._exchange_for(self._link, message)

    def exchange_of(self, message: bytes, peer: str) -> Exchange:
        return self._exchange

    async def render(self, sealed: bytes) -> bytes:
        self.response = await self._exchange.respond(sealed)
        return self.response.body


def inference(
    path: RequestPath,
    exchange_for: ExchangeFactory,
    *,
    error_fields: Mapping[str, object] = {},
) -> Route:
    """`exchange_for` gets the whole body, inflated. Long work there must yield to the loop."""

    async def answer(link: HttpLink) -> Response:
        conversion = _Conversion(link, exchange_for)
        await path.answer(conversion.exchange_of, link, conversion)
        return conversion.response

    return Route(answer, False, error_fields)


def query(
    gate: Gate,
    method: Callable[[HttpLink, bytes], Response],
    *,
    is_open: bool = False,
    error_fields: Mapping[str, object] = {},
) -> Route:
    """A route that answers at once, even on a busy or stopping server. Its body is small."""

    async def answer(link: HttpLink) -> Response:
        link.body_limit = _QUERY_LIMIT
        with gate.enter_query(link) as ticket:
            response = method(link, await ticket.receive())
            ticket.reply_with(response.body)
            return response

    return Route(answer, is_open, error_fields)
