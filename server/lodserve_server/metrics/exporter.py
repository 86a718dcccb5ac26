"""The HTTP server of /metrics."""

import ssl
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from lodserve_server.metrics.http import HttpServer
from lodserve_server.output import dropped_lines
from lodserve_server.transports.addresses import format_address, listen_error

_PATHS = ("/", "/metrics", "/metrics/")


class _LogCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        meaning = "Lines that standard error or standard output could not take."
        yield CounterMetricFamily("lodserve_log_lines_dropped", meaning, dropped_lines())


def _only_at_known_paths(metrics: WSGIApplication) -> WSGIApplication:
    """prometheus_client answers 200 at any path, which a probe of the wrong port would believe."""

    def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["PATH_INFO"] in _PATHS:
            return metrics(environ, start_response)
        start_response("404 Not Found", [("Content-Type", "application/json")])
        return [b'{"error": "this port serves only /metrics", "code": "NOT_FOUND"}\n']

    return answer


@contextmanager
def export_metrics(
    host: str, port: int, collectors: Iterable[Collector], tls: Callable[[], ssl.SSLContext] | None
) -> Iterator[str]:
    """Serves on threads of its own, so that scrapes never wait for calls. Yields the URL."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in (*collectors, _LogCollector()):
        registry.register(collector)
    try:
        server = HttpServer(host, port, tls)
    except (OSError, UnicodeError) as error:
        raise listen_error(host, port, "--metrics-port", error) from None
    server.set_app(_only_at_known_paths(make_wsgi_app(registry)))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"{'https' if tls else 'http'}://{format_address(host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()
