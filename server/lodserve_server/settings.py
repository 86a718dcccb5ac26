"""The server's settings. Each field is a flag of `lodserve serve`, and a LODSERVE_* variable."""

import re
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import click

from lodserve_kernels.limits import UNLIMITED, Limits

MIB = 1 << 20


class ByteSize(click.ParamType[int]):
    name = "size"

    def __init__(self, most: int = 1 << 62) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMG])I?)?B?", str(value).strip().upper())
        if not match:
            self.fail(f"{value!r} is not a size such as 65536, 512KiB or 64MiB", param, ctx)
        size = int(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))
        if not 1024 <= size <= self._most:
            self.fail(f"{value!r} is not between 1KiB and {self._most} bytes", param, ctx)
        return size


def _setting(default: Any, doc: str, **option: Any) -> Any:
    """`option` holds further arguments of click.Option."""
    return field(default=default, metadata={"help": doc, **option})


def _count(least: int, most: int | None = None) -> dict[str, Any]:
    return {"type": click.IntRange(least, most), "metavar": "COUNT"}


def _bare_host(text: str) -> str:
    return text.removeprefix("[").removesuffix("]")


_HOST: dict[str, Any] = {"type": _bare_host, "metavar": "HOST"}
_PORT: dict[str, Any] = {"type": click.IntRange(0, 65535), "metavar": "PORT"}
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}


@dataclass(frozen=True)
class Settings:
    host: str = _setting("127.0.0.1", "The address to listen on.", **_HOST)
    port: int = _setting(8001, "The gRPC port; 0 picks a free one.", **_PORT)
    unix: Path | None = _setting(  # noqa: RUF009
        None, "A Unix socket to listen on too.", type=Path, metavar="PATH"
    )
    metrics_host: str | None = _setting(None, "The address for metrics, if not --host.", **_HOST)
    metrics_port: int = _setting(8002, "The port of /metrics; 0 picks a free one.", **_PORT)
    no_metrics: bool = _setting(False, "Do not open the metrics port.", is_flag=True)
    health_port: int | None = _setting(
        None, "A port for probes: health checks alone, and never TLS.", **_PORT
    )
    tls_cert: Path | None = _setting(  # noqa: RUF009
        None, "The server's certificate chain, which turns on TLS.", **_FILE
    )
    tls_key: Path | None = _setting(None, "Its private key.", **_FILE)  # noqa: RUF009
    tls_client_ca: Path | None = _setting(  # noqa: RUF009
        None, "Accept only clients with a certificate from these authorities.", **_FILE
    )
    token_file: Path | None = _setting(  # noqa: RUF009
        None, "Accept only calls with one of these tokens, one on each line.", **_FILE
    )
    metrics_tls: bool = _setting(False, "Serve /metrics over TLS too.", is_flag=True)
    cores: str = _setting(
        "auto", "auto, big, little, all, or a list such as 0-3,6.", metavar="CORES"
    )
    no_pin: bool = _setting(False, "Let the system move workers between cores.", is_flag=True)
    pipelines: Path | None = _setting(  # noqa: RUF009
        None, "A folder of pipelines to serve.", type=click.Path(path_type=Path), metavar="DIR"
    )
    reload_interval: float = _setting(
        1.0,
        "How often to look for changed pipelines; 0 for never.",
        type=click.FloatRange(0, 86400),
        metavar="SECONDS",
    )
    max_image_pixels: int = _setting(
        50_000_000, "The most pixels in the encoded images of one call.", **_count(1)
    )
    max_message_size: int = _setting(
        64 * MIB, "The largest request or reply.", type=ByteSize(2**31 - 1), show_default="64MiB"
    )
    max_header_size: int = _setting(
        256 * 1024,
        "The most bytes of names, shapes and attributes in a request.",
        type=ByteSize(),
        show_default="256KiB",
    )
    max_tensors: int = _setting(1024, "The most input tensors in a call.", **_count(1, UNLIMITED))
    max_rank: int = _setting(8, "The most dimensions of an input.", **_count(1, 32))
    max_lod_depth: int = _setting(8, "The most LoD levels of an input.", **_count(0, 32))
    max_values: int = _setting(
        4_000_000,
        "The most LoD offsets, indices and listed values in a message.",
        **_count(1, UNLIMITED),
    )
    max_strings: int = _setting(
        250_000, "The most strings in a message's tensors.", **_count(1, UNLIMITED)
    )
    max_work: int = _setting(
        4_000_000_000, "The most steps of work that one operator may take.", **_count(1, UNLIMITED)
    )
    max_output_size: int = _setting(
        256 * MIB,
        "The most that one operator may allocate for its outputs and scratch memory.",
        type=ByteSize(),
        show_default="256MiB",
    )
    max_queue: int = _setting(256, "How many calls may wait for a worker.", **_count(0))
    max_streams: int = _setting(256, "How many streams may be open.", **_count(0))
    max_in_flight_size: int | None = _setting(
        None,
        "The most bytes in all requests and replies together.",
        type=ByteSize(),
        show_default="a quarter of the memory limit",
    )
    client_timeout: float = _setting(
        30.0,
        "How long a client may take to send a request or to read a reply.",
        type=click.FloatRange(0, 86400, min_open=True),
        metavar="SECONDS",
    )
    idle_timeout: float = _setting(
        600.0,
        "How long a stream may go without a frame; 0 for ever.",
        type=click.FloatRange(0),
        metavar="SECONDS",
    )
    shared_memory: bool = _setting(
        False, "Let clients on this box pass tensors in /dev/shm.", is_flag=True
    )
    max_shared_regions: int = _setting(
        64, "How many regions of shared memory may be registered.", **_count(1)
    )
    max_shared_size: int = _setting(
        1024 * MIB, "The most bytes in all those regions.", type=ByteSize(), show_default="1GiB"
    )
    grace: float = _setting(
        8.0,
        "How long accepted calls may take to finish after SIGTERM.",
        type=click.FloatRange(0),
        metavar="SECONDS",
    )
    stuck_after: float = _setting(
        300.0,
        "How long one job may hold a worker before health checks fail; 0 for ever.",
        type=click.FloatRange(0, 86400),
        metavar="SECONDS",
    )
    log_format: str = _setting(
        "text", "The form of the log's lines.", type=click.Choice(["text", "json"], False)
    )
    log_level: str = _setting(
        "info",
        "The least level to log; debug adds a line for every call.",
        type=click.Choice(["debug", "info", "warning", "error"], False),
    )

    @cached_property
    def limits(self) -> Limits:
        flags = [each.name for each in fields(Limits) if each.name.startswith("max_")]
        return Limits(**{name: getattr(self, name) for name in flags}, on_server=True)


def defaults_for(memory: int, workers: int) -> dict[str, Any]:
    """Lower limits for a small box, so that a call at the limits fits on every worker at once."""
    share = memory // 2 // max(workers, 2)
    bytes_per_pixel = 10  # Pillow's copy, a turned or converted one, and ours.
    return {
        "max_message_size": min(Settings.max_message_size, memory // 8),
        "max_output_size": min(Settings.max_output_size, share),
        "max_image_pixels": min(Settings.max_image_pixels, share // bytes_per_pixel),
    }
