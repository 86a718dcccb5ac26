"""The console: its static files, and the examples that fill its forms."""

from functools import partial
from pathlib import Path
from typing import Any

from lodserve_kernels.signature import Example
from lodserve_proto.errors import NotFoundError
from lodserve_proto.tensor import as_tensors
from lodserve_proto.wording import shown
from lodserve_server.calls.backend import Backend
from lodserve_server.json_tensors import to_json
from lodserve_server.transports.http.link import HttpLink
from lodserve_server.transports.http.responses import Response, json_response
from lodserve_server.transports.http.routes import Routes, query

_FOLDER = Path(__file__).with_name("static")
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With this, the browser refuses to read any string as markup.
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    # A cache must not mix the modules of two versions after an upgrade.
    "Cache-Control": "no-cache",
}
_MOST_EXAMPLE_ELEMENTS = 4096


def routes(backend: Backend) -> Routes:
    files = {
        path.name: Response(path.read_bytes(), _CONTENT_TYPES[path.suffix], _HEADERS)
        for path in _FOLDER.iterdir()
        if path.suffix in _CONTENT_TYPES
    }
    page = files.pop("index.html")
    return {
        "GET /": query(backend.gate, lambda link, body: page, is_open=True),
        "GET /console/{file}": query(backend.gate, partial(_file, files), is_open=True),
        "GET /v1/targets/{name}/example": query(backend.gate, partial(_example, backend)),
    }


def _file(files: dict[str, Response], link: HttpLink, body: bytes) -> Response:
    name = link.params["file"]
    if name not in files:
        raise NotFoundError(f"the console has no file {shown(name)}")
    return files[name]


def _example(backend: Backend, link: HttpLink, body: bytes) -> Response:
    """Answers with the body of a call that works, less any input that is too large to edit."""
    example = backend.catalog.find(link.params["name"]).signature.example or Example({})
    inputs: dict[str, Any] = {}
    for name, given in as_tensors(example.inputs).items():
        tensors = given if isinstance(given, list) else [given]
        if sum(tensor.data.size for tensor in tensors) <= _MOST_EXAMPLE_ELEMENTS:
            inputs[name] = list(map(to_json, given)) if isinstance(given, list) else to_json(given)
    return json_response({"inputs": inputs, "attrs": dict(example.attrs)})
