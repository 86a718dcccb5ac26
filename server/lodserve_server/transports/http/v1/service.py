"""POST /v1/run, and the targets and the status as JSON."""

import json
import math
from functools import partial
from typing import Any

from lodserve_server.calls.backend import Backend
from lodserve_server.transports.describe import describe
from lodserve_server.transports.documents import as_plain, status_document
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.responses import Response, json_response
from lodserve_server.transports.http.routes import Routes, inference, query
from lodserve_server.transports.http.v1.run_exchange import RunExchange
from lodserve_server.transports.status import Status


def routes(backend: Backend) -> Routes:
    status = Status(backend)

    def list_targets(link: HttpLink, body: bytes) -> Response:
        targets = [as_plain(describe(each.kind, each.signature)) for each in backend.catalog]
        return _response({"targets": targets})

    def describe_target(link: HttpLink, body: bytes) -> Response:
        target = backend.catalog.find(link.params["name"])
        return _response(as_plain(describe(target.kind, target.signature)))

    def report_status(link: HttpLink, body: bytes) -> Response:
        return _response(status_document(status.now()))

    return {
        "POST /v1/run/{name}": inference(backend.path, partial(RunExchange.read, backend)),
        "GET /v1/targets": query(backend.gate, list_targets),
        "GET /v1/targets/{name}": query(backend.gate, describe_target),
        "GET /v1/status": query(backend.gate, report_status),
    }


def _response(document: Any) -> Response:
    return json_response(_strict(document))


def _strict(value: Any) -> Any:
    """An attribute's default or bound may be infinite, which becomes a string as in a tensor."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_strict, value)]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
