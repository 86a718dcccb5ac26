"""The server's settings. Each field is a flag of `lodserve serve`, and a LODSERVE_* variable."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lodserve_kernels.limits import UNLIMITED, Limits

MIB = 1 << 20

Kind = Literal[
    "flag",
    "choice",
    "host",
    "port",
    "path",
    "file",
    "dir",
    "cores",
    "origins",
    "count",
    "size",
    "seconds",
]


@dataclass(frozen=True)
class Declaration:
    """What a setting means, and which values the command line accepts for it."""

    doc: str
    kind: Kind
    least: int = 0
    most: int | None = None
    positive: bool = False
    choices: tuple[str, ...] = ()
    default_in_words: str | None = None


def _setting(default: Any, doc: str, kind: Kind, **details: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(doc, kind, **details)})


@dataclass(frozen=True)
class Settings:
    host: str = _setting("127.0.0.1", "The address to listen on.", "host")
    port: int = _setting(8001, "The gRPC port; 0 picks a free one.", "port")
    unix: Path | None = _setting(  # noqa: RUF009
        None, "A Unix socket to listen on too.", "path"
    )
    http_port: int | None = _setting(
        None, "A port for HTTP and the console; 0 picks a free one.", "port"
    )
    allowed_origins: str | None = _setting(
        None, "Other origins whose web pages may use HTTP, with commas between; or *.", "origins"
    )
    metrics_host: str | None = _setting(None, "The address for metrics, if not --host.", "host")
    metrics_port: int = _setting(8002, "The port of /metrics; 0 picks a free one.", "port")
    no_metrics: bool = _setting(False, "Do not open the metrics port.", "flag")
    health_port: int | None = _setting(
        None, "A port for probes: health checks alone, and never TLS.", "port"
    )
    tls_cert: Path | None = _setting(  # noqa: RUF009
        None, "The server's certificate chain, which turns on TLS.", "file"
    )
    tls_key: Path | None = _setting(None, "Its private key.", "file")  # noqa: RUF009
    tls_client_ca: Path | None = _setting(  # noqa: RUF009
        None, "Accept only clients with a certificate from these authorities.", "file"
    )
    token_file: Path | None = _setting(  # noqa: RUF009
        None, "Accept only calls with one of these tokens, one on each line.", "file"
    )
    metrics_tls: bool = _setting(False, "Serve /metrics over TLS too.", "flag")
    cores: str = _setting("auto", "auto, big, little, all, or a list such as 0-3,6.", "cores")
    no_pin: bool = _setting(False, "Let the system move workers between cores.", "flag")
    pipelines: Path | None = _setting(  # noqa: RUF009
        None, "A folder of pipelines to serve.", "dir"
    )
    reload_interval: float = _setting(
        1.0, "How often to look for changed pipelines; 0 for never.", "seconds", most=86400
    )
    max_image_pixels: int = _setting(
        50_000_000, "The most pixels in the encoded images of one call.", "count", least=1
    )
    max_message_size: int = _setting(
        64 * MIB, "The largest request or reply.", "size", most=2**31 - 1, default_in_words="64MiB"
    )
    max_header_size: int = _setting(
        256 * 1024,
        "The most bytes of names, shapes and attributes in a request.",
        "size",
        default_in_words="256KiB",
    )
    max_tensors: int = _setting(
        5120, "The most input tensors in a call.", "count", least=1, most=UNLIMITED
    )
    max_rank: int = _setting(8, "The most dimensions of an input.", "count", least=1, most=32)
    max_lod_depth: int = _setting(8, "The most LoD levels of an input.", "count", most=32)
    max_values: int = _setting(
        4_000_000,
        "The most LoD offsets, indices and listed values in a message.",
        "count",
        least=1,
        most=UNLIMITED,
    )
    max_strings: int = _setting(
        250_000, "The most strings in a message's tensors.", "count", least=1, most=UNLIMITED
    )
    max_work: int = _setting(
        4_000_000_000,
        "The most steps of work that one operator may take.",
        "count",
        least=1,
        most=UNLIMITED,
    )
    max_output_size: int = _setting(
        256 * MIB,
        "The most that one operator may allocate for its outputs and scratch memory.",
        "size",
        default_in_words="256MiB",
    )
    max_queue: int = _setting(256, "How many calls may wait for a worker.", "count")
    max_streams: int = _setting(256, "How many streams may be open.", "count")
    max_connections: int = _setting(512, "How many HTTP connections may be open.", "count", least=2)
    max_in_flight_size: int | None = _setting(
        None,
        "The most bytes in all requests and replies together.",
        "size",
        default_in_words="a quarter of the memory limit",
    )
    client_timeout: float = _setting(
        30.0,
        "How long a client may take to send a request or to read a reply.",
        "seconds",
        most=86400,
        positive=True,
    )
    idle_timeout: float = _setting(
        600.0, "How long a stream or an HTTP connection may be idle; 0 for ever.", "seconds"
    )
    max_sessions: int = _setting(256, "How many sessions may have a state.", "count", least=1)
    max_state_size: int = _setting(
        4 * MIB,
        "The most that a pipeline may keep for one stream or session.",
        "size",
        default_in_words="4MiB",
    )
    session_timeout: float = _setting(
        600.0, "How long a session's state lasts without a frame; 0 for ever.", "seconds"
    )
    shared_memory: bool = _setting(
        False, "Let clients on this box pass tensors in /dev/shm.", "flag"
    )
    max_shared_regions: int = _setting(
        64, "How many regions of shared memory may be registered.", "count", least=1
    )
    max_shared_size: int = _setting(
        1024 * MIB, "The most bytes in all those regions.", "size", default_in_words="1GiB"
    )
    grace: float = _setting(
        8.0, "How long accepted calls may take to finish after SIGTERM.", "seconds"
    )
    stuck_after: float = _setting(
        300.0,
        "How long one job may hold a worker before health checks fail; 0 for ever.",
        "seconds",
        most=86400,
    )
    slow_after: float = _setting(
        0.0, "Log each call that takes longer than this, with its steps; 0 for none.", "seconds"
    )
    log_format: str = _setting(
        "text", "The form of the log's lines.", "choice", choices=("text", "json")
    )
    log_level: str = _setting(
        "info",
        "The least level to log; debug adds a line for every call.",
        "choice",
        choices=("debug", "info", "warning", "error"),
    )

    @cached_property
    def limits(self) -> Limits:
        flags = [each.name for each in fields(Limits) if each.name.startswith("max_")]
        return Limits(**{name: getattr(self, name) for name in flags}, on_server=True)
