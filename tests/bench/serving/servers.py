"""How each server is set up, started on loopback, watched and stopped."""

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import grpc
import psutil

from bench.gaps import Unavailable
from bench.row import OURS
from bench.serving import echo, install, targets
from lodserve_proto.oip import oip_pb2
from support.server import LODSERVE, PATIENCE_SECONDS

HOST = "127.0.0.1"
OUR_HTTP = f"{OURS}, HTTP"
HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
PEER_ENV = {
    "PYTHONPATH": str(HERE / "models"),
    "OPENBLAS_NUM_THREADS": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# Our server keeps large freed blocks. An echo that paid for their page faults would be no floor.
KEPT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class Running:
    process: psutil.Process
    address: str
    http_url: str  # Only MLServer and OUR_HTTP listen there.
    ready_seconds: float

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        # The number of a process's CPU clock, which is exact where /proc counts in 10 ms ticks.
        return sum(time.clock_gettime(~each.pid << 3 | 2) for each in self.processes())

    def megabytes(self, kind):
        return sum(getattr(each.memory_full_info(), kind) for each in self.processes()) / 1e6

    def call(self, path, request):
        with grpc.insecure_channel(self.address, echo.LIMITS) as channel:
            return channel.unary_unary(path)(request, timeout=PATIENCE_SECONDS)

    def post(self, path, body, headers):
        request = urllib.request.Request(self.http_url + path, body, headers)
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
            return response.headers, response.read()

    def is_ready(self):
        request = oip_pb2.ModelReadyRequest(name="softmax").SerializeToString()
        try:
            socket.create_connection(self.address.split(":")).close()  # Far cheaper than a call.
            reply = self.call(f"/{echo.SERVICE}/ModelReady", request)
        except ConnectionRefusedError:
            return False
        except grpc.RpcError as error:
            return error.code() is grpc.StatusCode.UNIMPLEMENTED  # An echo has no models.
        return oip_pb2.ModelReadyResponse.FromString(reply).ready


@contextmanager
def running(set_up, pipelines=None):
    """`set_up` fills a folder, and gives a command and its variables. See SERVERS.

    The server has `softmax`, and what `targets.install` has put in the folder `pipelines`.
    """
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        ports = _free_ports(3)
        command, env = set_up(Path(name), ports, pipelines)
        start = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), cwd=name, env=os.environ | env, stdout=log, stderr=log
        )
        server = Running(process, f"{HOST}:{ports[0]}", f"http://{HOST}:{ports[1]}", 0)
        try:
            while not server.is_ready():
                if process.poll() is not None or time.perf_counter() > start + PATIENCE_SECONDS:
                    log.seek(0)
                    print(output := log.read()[-2000:], file=sys.stderr)
                    raise Unavailable(" ".join(["it did not start:", *output.splitlines()[-1:]]))
                time.sleep(0.005)
            server.ready_seconds = time.perf_counter() - start
            yield server
        finally:
            _stop(server)


def lodserve(folder, ports, pipelines, flags=()):
    command = [*LODSERVE, "serve", "--host", HOST, "--port", ports[0], "--metrics-port", ports[2]]
    if pipelines:
        command += ["--pipelines", pipelines]
    # pip compiles what it installs, but a checkout is compiled by its first launch.
    return [*command, *flags], {"PYTHONDONTWRITEBYTECODE": ""}


def lodserve_with_http(folder, ports, pipelines):
    return lodserve(folder, ports, pipelines, ["--http-port", ports[1]])


def bare_echo(form, folder, ports, pipelines):
    return [sys.executable, "-P", echo.__file__, form, ports[0]], KEPT_MEMORY


def triton(folder, ports, pipelines, *, instances=1, batching=False):
    environment = install.environment("triton")
    home = install.triton_home(environment)
    models = {
        "softmax": {
            "max_batch_size": 1024,
            "input": [{"name": "X", "data_type": "TYPE_FP32", "dims": [-1]}],
            "output": [{"name": "Out", "data_type": "TYPE_FP32", "dims": [-1]}],
            **({"dynamic_batching": {}} if batching else {}),
        }
    }
    sources = {"softmax": "triton_softmax.py"}
    for pipeline in pipelines.iterdir() if pipelines else ():
        sources[pipeline.name], config = targets.TRITON[pipeline.name]
        parameters = {"folder": pipeline, "threads": CORES if pipeline.name == "latency" else 1}
        models[pipeline.name] = config | {
            "parameters": [
                {"key": key, "value": {"string_value": str(value)}}
                for key, value in parameters.items()
            ]
        }
    for name, config in models.items():
        version = folder / "models" / name / "1"
        version.mkdir(parents=True)
        shutil.copy(HERE / "models" / sources[name], version / "model.py")
        for module in (HERE / "models/plain_softmax.py", HERE.parent / "plain_detect.py"):
            shutil.copy(module, version)
        config |= {"backend": "python", "instance_group": {"count": instances, "kind": "KIND_CPU"}}
        (version.parent / "config.pbtxt").write_text(_text_format(config))
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={home / 'backends'}",
        f"--grpc-address={HOST}",
        f"--grpc-port={ports[0]}",
        "--allow-http=false",
        "--allow-metrics=false",
        "--log-info=false",
    ]
    # With any of these wrong, it answers OK with empty outputs.
    return command, PEER_ENV | {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": str(install.site_packages(environment)),
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }


def mlserver(folder, ports, pipelines):
    """With the model in the server's own process, and neither a log line nor metrics for a call."""
    settings = {
        "host": HOST,
        **dict(zip(("grpc_port", "http_port", "metrics_port"), ports, strict=True)),
        "parallel_workers": 0,
        "debug": False,
        "metrics_endpoint": None,
    }
    model = {"name": "softmax", "implementation": "mlserver_softmax.Softmax"}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    return [install.environment("mlserver") / "bin/mlserver", "start", folder], PEER_ENV


# No one setting of Triton is best at every load. What follows a comma names a form of a server.
SERVERS = {
    OURS: lodserve,
    OUR_HTTP: lodserve_with_http,
    "echo": partial(bare_echo, "asyncio"),
    "echo, threaded": partial(bare_echo, "threaded"),
    "Triton": triton,
    "Triton, batching": partial(triton, batching=True),
    "Triton, per core": partial(triton, batching=True, instances=CORES),
    "MLServer": mlserver,
}


def family(side):
    return side.partition(",")[0]


def _text_format(message):
    """Protobuf's text form, which is JSON with bare field names and enum values."""
    return re.sub(r'"(\w+)"(?=:)|"((?:TYPE|KIND)_\w+)"', r"\1\2", json.dumps(message))[1:-1]


def _free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _stop(server):
    """Gently at first, so that Triton removes its shared memory."""
    with suppress(psutil.NoSuchProcess):
        processes = server.processes()
        server.process.terminate()
        for process in psutil.wait_procs(processes, timeout=10)[1]:
            process.kill()
