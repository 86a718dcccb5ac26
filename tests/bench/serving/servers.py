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

from bench import data
from bench.row import OURS
from bench.serving import echo, install
from lodserve_proto.oip import oip_pb2
from support.detect import install_detect
from support.server import LODSERVE, PATIENCE_SECONDS

HOST = "127.0.0.1"
OUR_HTTP = f"{OURS}, HTTP"
HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))
# Each `threads` setting of `detect` is a model of that name, with this many threads for a call.
DETECTORS = {"throughput": 1, "latency": CORES}
PEER_ENV = {"PYTHONPATH": str(HERE / "models"), "OPENBLAS_NUM_THREADS": "1"}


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
def running(set_up, *, detect=False):
    """`set_up` fills a folder, and gives a command and its variables. See SERVERS."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        ports = _free_ports(3)
        command, env = set_up(Path(name), ports, detect)
        start = time.perf_counter()
        process = psutil.Popen(
            list(map(str, command)), cwd=name, env=os.environ | env, stdout=log, stderr=log
        )
        server = Running(process, f"{HOST}:{ports[0]}", f"http://{HOST}:{ports[1]}", 0)
        try:
            while not server.is_ready():
                if process.poll() is not None or time.perf_counter() > start + PATIENCE_SECONDS:
                    log.seek(0)
                    raise install.Unavailable(f"it did not start:\n{log.read()[-2000:]}")
                time.sleep(0.005)
            server.ready_seconds = time.perf_counter() - start
            yield server
        finally:
            _stop(server)


def lodserve(folder, ports, detect, flags=()):
    command = [*LODSERVE, "serve", "--host", HOST, "--port", ports[0], "--metrics-port", ports[2]]
    if detect:
        _install_detectors(folder)
        command += ["--pipelines", folder]
    # pip compiles what it installs, but a checkout is compiled by its first launch.
    return [*command, *flags], {"PYTHONDONTWRITEBYTECODE": ""}


def lodserve_with_http(folder, ports, detect):
    return lodserve(folder, ports, detect, ["--http-port", ports[1]])


def bare_echo(form, folder, ports, detect):
    return [sys.executable, "-P", echo.__file__, form, ports[0]], {}


def triton(folder, ports, detect, *, instances=1, batching=False):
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
    for pipeline in _install_detectors(folder) if detect else ():
        parameters = {"folder": pipeline, "threads": DETECTORS[pipeline.name]}
        models[pipeline.name] = {
            "input": [{"name": "Image", "data_type": "TYPE_STRING", "dims": [1]}],
            "output": [
                {"name": "Out", "data_type": "TYPE_FP32", "dims": [-1, 6]},
                {"name": "Labels", "data_type": "TYPE_STRING", "dims": [-1]},
            ],
            "parameters": [
                {"key": key, "value": {"string_value": str(value)}}
                for key, value in parameters.items()
            ],
        }
    for name, config in models.items():
        version = folder / "models" / name / "1"
        version.mkdir(parents=True)
        source = "triton_detect.py" if name in DETECTORS else "triton_softmax.py"
        shutil.copy(HERE / "models" / source, version / "model.py")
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


def mlserver(folder, ports, detect):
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
    "echo, threaded": partial(bare_echo, "threaded"),
    "echo, asyncio": partial(bare_echo, "asyncio"),
    "Triton": triton,
    "Triton, batching": partial(triton, batching=True),
    "Triton, per core": partial(triton, batching=True, instances=CORES),
    "MLServer": mlserver,
}


def family(side):
    return side.partition(",")[0]


def _install_detectors(pipelines):
    folders = []
    for threads in DETECTORS:
        folders.append(install_detect(pipelines, Path(data.FOLDER)).rename(pipelines / threads))
        file = folders[-1] / "pipeline.toml"
        file.write_text(f'threads = "{threads}"\n' + re.sub("(?m)^threads.*", "", file.read_text()))
    return folders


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
