"""How a request finds its route, and how its response leaves."""

import re
from urllib.parse import unquote

from aiohttp import web

from lodserve_proto.errors import LodserveError, NotFoundError, UnauthenticatedError
from lodserve_server.access.tokens import Tokens
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.responses import error_response
from lodserve_server.transports.http.routes import Route, Routes


class Router:
    def __init__(self, routes: Routes, tokens: Tokens | None) -> None:
        self._tokens = tokens
        self._routes = [
            (re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", key)), route)
            for key, route in routes.items()
        ]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        link, route = HttpLink(request, {}), None
        try:
            try:
                route, link.params = self._find(request)
                tokens = None if route.is_open else self._tokens
                if tokens and (why := tokens.objection(link.metadata())):
                    raise UnauthenticatedError(why)
                response = await route.answer(link)
            except LodserveError as error:
                response = error_response(error, route.error_fields if route else {})
            headers = {"Content-Type": response.content_type, **response.headers}
            return web.Response(body=response.body, status=response.status, headers=headers)
        finally:
            link.close()

    def _find(self, request: web.BaseRequest) -> tuple[Route, dict[str, str]]:
        wanted = f"{request.method.replace('HEAD', 'GET')} {request.rel_url.raw_path}"
        for pattern, route in self._routes:
            if match := pattern.fullmatch(wanted):
                return route, {name: unquote(part) for name, part in match.groupdict().items()}
        raise NotFoundError("no such route")
