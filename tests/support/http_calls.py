"""HTTP calls with real curl, with http.client, and on a bare socket."""

import http.client
import json
import socket
import subprocess
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

from support.server import PATIENCE_SECONDS


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.headers["Content-Type"].startswith("application/json")
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]


def tensor_body(values, dtype="float32", **more):
    """The JSON of a call whose one input is X."""
    tensor = {"dtype": dtype, "shape": [len(values)], "data": values}
    return json.dumps({"inputs": {"X": tensor}, **more}).encode()


def connect(server, tls=None):
    """A socket to the server's HTTP port, on loopback."""
    plain = socket.create_connection(
        ("127.0.0.1", urlsplit(server.http_url).port), PATIENCE_SECONDS
    )
    return tls.wrap_socket(plain, server_hostname="localhost") if tls else plain


def head(method, path, headers):
    lines = [f"{name}: {value}" for name, value in {"Host": "localhost", **headers}.items()]
    return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode()


def send(connection, path, body=None, headers=None, method=None):
    """Sends all of a request before it reads anything, as most clients do."""
    given = {"Content-Type": "application/json", "Content-Length": len(body)} if body else {}
    method = method or ("GET" if body is None else "POST")
    connection.sendall(head(method, path, given | (headers or {})) + (body or b""))
    return connection


def receive(connection, method=None):
    with closing(http.client.HTTPResponse(connection, method=method)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def call(server, path, body=None, headers=None, method=None, tls=None):
    with connect(server, tls) as connection:
        return receive(send(connection, path, body, headers, method), method)


def curl(*arguments):
    """Returns the reply's body, and curl's own facts such as `http_code` and `size_upload`."""
    command = ["curl", "-q", "--silent", "--noproxy", "*", "--write-out", "%{stderr}%{json}"]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, timeout=PATIENCE_SECONDS
    )
    return done.stdout, json.loads(done.stderr)
