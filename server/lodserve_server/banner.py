"""What the server prints when it is ready."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from lodserve_kernels import isa
from lodserve_kernels._native import WorkerStatus
from lodserve_server.about import version
from lodserve_server.access.policy import summary
from lodserve_server.machine.core_plan import CorePlan, format_cpus
from lodserve_server.settings import Settings

_EXAMPLE = "call sequence_softmax 'X=[1,2,3,1,1]' --lod 'X=[[0,3,5]]'"


def banner(
    address: str,
    http_url: str | None,
    metrics_url: str | None,
    health_address: str | None,
    plan: CorePlan,
    workers: Sequence[WorkerStatus],
    settings: Settings,
) -> str:
    pinned = sum(worker.pinned for worker in workers)
    pinning = {0: "not pinned", len(workers): "pinned"}.get(pinned, f"{pinned} pinned")
    cpus = format_cpus([worker.cpu for worker in workers])
    reachable = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]", "[::1]")
    option = "" if reachable == "127.0.0.1:8001" else f" --address {shlex.quote(reachable)}"
    return "\n".join(
        [
            f"lodserve {version()} is serving",
            f"  gRPC     {address}" + (f" and unix:{settings.unix}" if settings.unix else ""),
            *([f"  HTTP     {http_url}"] if http_url else []),
            f"  metrics  {metrics_url or 'off'}",
            *([f"  health   {health_address}"] if health_address else []),
            f"  access   {summary(settings)}",
            f"  kernels  {isa.current()}",
            f"  workers  {len(workers)} on CPU {cpus}, {pinning}. {plan.reason}",
            f"Try: {_command()} {_EXAMPLE}{option}{_access_options(settings)}",
        ]
    )


def _access_options(settings: Settings) -> str:
    """Only the token's file is known here; the others are for the reader to fill in."""
    words = ["--tls-ca", "CA.pem"] if settings.tls_cert else []
    if settings.tls_client_ca:
        words += ["--tls-cert", "CLIENT.pem", "--tls-key", "CLIENT.key"]
    if settings.token_file:
        words += ["--token-file", str(settings.token_file)]
    return "".join(f" {shlex.quote(word)}" for word in words)


def _command() -> str:
    """How to run lodserve from here: a virtual environment need not be on the PATH."""
    script = Path(sys.executable).with_name("lodserve")
    if shutil.which("lodserve") or not script.exists():
        return "lodserve"
    return shlex.quote(min(str(script), os.path.relpath(script), key=len))
