"""The HTTP server of /metrics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from lodserve_server.ports import listen_error


@contextmanager
def export_metrics(host: str, port: int, collectors: Iterable[Collector]) -> Iterator[int]:
    """Serves on threads of its own, so that scrapes never wait for calls. Yields the port."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in collectors:
        registry.register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise listen_error(host, port, "--metrics-port", error) from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
