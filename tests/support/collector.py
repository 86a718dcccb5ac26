"""An OTLP receiver on loopback, over gRPC and HTTP, built on OpenTelemetry's own messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from support.server import wait_until


@dataclass
class Node:
    span: object
    attributes: dict
    resource: dict
    headers: dict
    children: list = field(default_factory=list)

    def __getitem__(self, name):
        (child,) = (each for each in self.children if each.span.name == name)
        return child

    def names(self):
        return [each.span.name for each in self.children]

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def times(self):
        return self.span.start_time_unix_nano, self.span.end_time_unix_nano

    @property
    def seconds(self):
        return (self.times[1] - self.times[0]) / 1e9


def _plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.roots = []
        self.refuses = False
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.collector = self
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        self.ports = {"grpc": grpc_port, "http/protobuf": self._http.server_port}

    def Export(self, request, context):
        if self.refuses:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "no")
        self.take(request, dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    def take(self, request, headers):
        nodes = {
            span.span_id: Node(
                span, _plain(span.attributes), _plain(group.resource.attributes), headers
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        }
        roots = []
        for node in nodes.values():
            parent = nodes.get(node.span.parent_span_id)
            (parent.children if parent else roots).append(node)
        self.roots += roots

    def find(self, request_id):
        return [root for root in self.roots if root.attributes["lodserve.request_id"] == request_id]

    def wait_for(self, request_id, count=1):
        wait_until(lambda: len(self.find(request_id)) >= count)
        return self.find(request_id)

    def close(self):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        collector = self.server.collector
        accepted = self.path == "/v1/traces" and not collector.refuses
        if accepted:
            headers = {name.lower(): value for name, value in self.headers.items()}
            collector.take(messages.ExportTraceServiceRequest.FromString(body), headers)
        self.send_response(200 if accepted else 403)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def variables(protocol, port, **more):
    """What makes a server send its traces to this port of loopback."""
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "no_proxy": "127.0.0.1",
        **more,
    }
