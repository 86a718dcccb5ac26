"""How a request finds its route or is refused, and how its response leaves."""

import asyncio
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import unquote

from aiohttp import web

from lodserve_proto import errors
from lodserve_server.access.tokens import Tokens
from lodserve_server.calls.request_path import public_error
from lodserve_server.context import CallContext
from lodserve_server.logs import fields
from lodserve_server.settings import Settings
from lodserve_server.transports.http.connection import Connection
from lodserve_server.transports.http.counts import UNKNOWN_ROUTE, HttpCounts
from lodserve_server.transports.http.form_tokens import NO_FORM_TOKEN, FormToken, FormTokens
from lodserve_server.transports.http.link import HttpLink, metadata
from lodserve_server.transports.http.origins import Origins, cors_headers, preflight_headers
from lodserve_server.transports.http.responses import (
    ForbiddenError,
    Response,
    WrongMethodError,
    error_response,
)
from lodserve_server.transports.http.routes import Route, Routes

log = logging.getLogger(__name__)

_CLIENT_WENT_AWAY = 499  # nginx made this status usual. It is counted, and never sent.
# A longer body leaves in pieces, or the transport would hold a copy that the gate cannot count.
_SENT_AT_ONCE = 256 * 1024
_LONGEST_QUOTE = 100
_EVERY_RESPONSE = {"Server": "lodserve", "X-Content-Type-Options": "nosniff", "Vary": "Origin"}


class _Match(NamedTuple):
    key: str
    route: Route | None
    params: Mapping[str, str]


class Router:
    def __init__(
        self,
        routes: Routes,
        settings: Settings,
        tokens: Tokens | None,
        stopping: asyncio.Event,
        counts: HttpCounts,
    ) -> None:
        self._routes = [(_pattern(key), key, route) for key, route in routes.items()]
        self._methods = sorted({key.split()[0] for key in routes})
        self._find = lru_cache(64)(self._search)
        self._settings = settings
        self._origins = Origins(settings)
        self._tokens = tokens
        self._form_tokens = FormTokens()
        self._stopping = stopping
        self._counts = counts
        self._links: set[HttpLink] = set()
        # The other connections are left for probes, and for telling clients to come back.
        self._most_requests = settings.max_connections * 3 // 4
        counts.started.update(dict.fromkeys(routes, 0))

    def cancel_all(self, error: errors.LodserveError) -> None:
        for link in self._links:
            link.cancel(error)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.is_answering = True
        key, route, params = self._find(request.method, request.rel_url.raw_path)
        self._counts.started[key] += 1
        link, status, headers = None, _CLIENT_WENT_AWAY, dict(_EVERY_RESPONSE)
        try:
            try:
                form = NO_FORM_TOKEN
                if self._tokens and route and route.token_field:
                    form = await self._form_token(request, connection, route.token_field)
                if self._screen(request, connection, key, route, form.token, headers):
                    response = Response(b"", status=204)
                elif route is None:
                    raise self._no_route(request)
                else:
                    most = self._settings.max_message_size
                    link = HttpLink(request, connection, params, most, form)
                    response = await self._answer(route, link)
            except errors.LodserveError as error:
                response = error_response(error, route.error_fields if route else {})
            sent = await self._send(request, response, headers)
            status = response.status
            return sent
        except ConnectionError:
            # aiohttp takes any other exception for a fault of the server.
            raise asyncio.CancelledError from None
        finally:
            if link:
                link.note_sent()
                self._links.discard(link)
            connection.note_answered()
            self._counts.handled[key, status] += 1

    async def _form_token(
        self, request: web.BaseRequest, connection: Connection, field: str
    ) -> FormToken:
        if "Authorization" in request.headers:
            return NO_FORM_TOKEN
        with connection.as_waiting():
            return await self._form_tokens.find(request, field)

    def _screen(
        self,
        request: web.BaseRequest,
        connection: Connection,
        key: str,
        route: Route | None,
        form_token: str,
        reply_headers: dict[str, str],
    ) -> bool:
        """Refuses a request for its headers, or returns whether it is a browser's preflight."""
        headers, is_open = request.headers, bool(route and route.is_open)
        if "X-Request-Id" in headers:
            reply_headers["X-Request-Id"] = CallContext(metadata=lambda: metadata(headers)).id
        try:
            if origin := self._origins.check(headers, is_open=is_open):
                reply_headers |= cors_headers(origin)
                if request.method == "OPTIONS":
                    reply_headers |= preflight_headers(headers)
                    return True
            if is_open or route is None:
                return False
            if self._tokens and (why := self._tokens.objection(metadata(headers, form_token))):
                if route.token_field and not form_token:
                    why += f", or as the field {route.token_field} in the form's first 4 MiB"
                raise errors.UnauthenticatedError(why.replace("the metadata", "the header"))
            if len(self._links) >= self._most_requests:
                raise errors.OverloadedError(
                    f"the server is busy: it has {len(self._links)} HTTP requests under way "
                    f"(--max-connections {self._settings.max_connections})"
                )
        except (ForbiddenError, errors.UnauthenticatedError, errors.OverloadedError) as error:
            facts = fields(method=key, peer=connection.peer, code=error.code, error=str(error))
            log.warning("call refused", extra=facts)
            raise
        return False

    async def _answer(self, route: Route, link: HttpLink) -> Response:
        self._links.add(link)
        try:
            return await route.answer(link)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not (link.interruption and task) or task.uncancel():
                raise
            # The monitor gives one error to many clients, and raising it would keep their frames.
            return error_response(link.interruption, route.error_fields)
        except errors.LodserveError:
            raise
        except Exception as cause:
            facts = fields(request_id=link.call.id, peer=link.peer)
            log.error("request failed", exc_info=cause, extra=facts)
            raise public_error(cause, link.call.id) from None
        finally:
            link.note_answered()

    async def _send(
        self, request: web.BaseRequest, response: Response, headers: dict[str, str]
    ) -> web.StreamResponse:
        body = response.body
        headers["Content-Type"] = response.content_type
        headers.update(response.headers)
        is_short = len(body) <= _SENT_AT_ONCE or request.method == "HEAD"
        if is_short:
            sent: web.StreamResponse = web.Response(
                body=body, status=response.status, headers=headers
            )
        else:
            sent = web.StreamResponse(status=response.status, headers=headers)
            sent.content_length = len(body)
        # aiohttp reads and drops the rest of a refused body, so that the client gets to its error.
        is_full = self._counts.connections >= self._settings.max_connections
        if is_full or self._stopping.is_set() or not request.content.is_eof():
            sent.force_close()
        await sent.prepare(request)
        if not is_short:
            for start in range(0, len(body), _SENT_AT_ONCE):
                await sent.write(memoryview(body)[start : start + _SENT_AT_ONCE])
        await sent.write_eof()
        return sent

    def _search(self, method: str, path: str) -> _Match:
        wanted = f"{'GET' if method == 'HEAD' else method} {path}"
        for pattern, key, route in self._routes:
            if match := pattern.fullmatch(wanted):
                params = {name: unquote(part) for name, part in match.groupdict().items()}
                return _Match(key, route, params)
        return _Match(UNKNOWN_ROUTE, None, {})

    def _no_route(self, request: web.BaseRequest) -> errors.LodserveError:
        path = request.rel_url.raw_path
        quoted = repr(path[:_LONGEST_QUOTE])
        if allowed := ", ".join(each for each in self._methods if self._search(each, path).route):
            return WrongMethodError(f"{quoted} takes {allowed}, not {request.method}", allowed)
        return errors.NotFoundError(f"there is no route {quoted}")


def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(template)))
