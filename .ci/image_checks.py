"""Tests of the images that check-image has built."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.utils import canonicalize_name

from runtimes.tflite_files import tensor, write_model
from support.pipelines import onnx_model, scaling_model, write_pipeline

ROOT = Path(__file__).parents[1]
ARCHITECTURES = os.environ["ARCHITECTURES"].split()  # This machine's comes first.
MOST_ADDED_MB = {"default": 250, "slim": 120, "full": 600}
SERVER_IP, CLIENT_IP = "192.0.2.1", "192.0.2.2"
LOCKED_DOWN = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all"]
LOCKED_DOWN += ["--security-opt=no-new-privileges", "--pull=never"]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def inspect(name):
    return json.loads(run("podman", "inspect", name))[0]


def logs(container):
    return subprocess.getoutput(f"podman logs {container}")


def run_client(network, code, *arguments):
    inside = ["ip", "netns", "exec", network[1], "env", "no_proxy=*"]
    return json.loads(run(*inside, sys.executable, "-c", code, *arguments))


class Image:
    def __init__(self, target, architecture, folder):
        self.target, self.architecture = target, architecture
        self.name = f"localhost/lodserve:{target}-{architecture}"
        self.emulated = architecture != ARCHITECTURES[0]
        self.flags, self.python = LOCKED_DOWN, ["python3"]
        if self.emulated:
            # ONNX Runtime crashes on the host's cpuinfo, which qemu passes through.
            (folder / "cpuinfo").write_text(
                "".join(
                    f"processor\t: {cpu}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\n"
                    "CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\n"
                    "CPU revision\t: 4\n\n"
                    for cpu in range(os.cpu_count())
                )
            )
            self.flags = [
                *LOCKED_DOWN,
                f"--volume={shutil.which('qemu-aarch64-static')}:/qemu:ro",
                f"--volume={folder}/cpuinfo:/proc/cpuinfo:ro",
            ]
            # A Cortex-A53 has no instruction after ARMv8.0.
            self.python = [
                "/qemu",
                "-cpu",
                "cortex-a53",
                f"/usr/bin/python3.{sys.version_info.minor}",
            ]

    def run_python(self, code, *flags):
        flags = [*self.flags, *flags, "--network=none", "--entrypoint=", "--rm"]
        return run("podman", "run", *flags, self.name, *self.python, "-c", code)

    def serve(self, *flags):
        command = [self.name]
        if self.emulated:
            command = [
                "--entrypoint=",
                self.name,
                *self.python,
                "/opt/lodserve/bin/lodserve",
                "serve",
            ]
        container = run("podman", "run", "--detach", *self.flags, *flags, *command)
        while "Try: " not in logs(container):
            assert inspect(container)["State"]["Running"], logs(container)
            time.sleep(0.5)
        return container


@pytest.fixture(params=[f"{t}-{a}" for a in ARCHITECTURES for t in MOST_ADDED_MB])
def image(request, tmp_path):
    return Image(*request.param.split("-"), tmp_path)


@pytest.fixture
def root(image):
    yield Path(run("podman", "image", "mount", image.name))
    run("podman", "image", "unmount", image.name)


@pytest.fixture
def network():
    """Two namespaces and a cable. As with `docker run -p`, no call arrives by loopback."""
    server, client = names = [f"lodserve-{side}-{os.getpid()}" for side in ("server", "client")]
    try:
        for name in names:
            run("ip", "netns", "add", name)
        run(
            "ip",
            "-n",
            server,
            "link",
            "add",
            "eth0",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            client,
        )
        for name, address in zip(names, (SERVER_IP, CLIENT_IP), strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield server, client
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_size_and_settings(image):
    details = inspect(image.name)
    added = (details["Size"] - inspect(f"localhost/base:{image.architecture}")["Size"]) / 1e6
    print(f"\n{image.name} adds {added:.0f} MB")
    assert added <= MOST_ADDED_MB[image.target]
    assert details["Architecture"] == image.architecture
    assert set(details["Config"]["ExposedPorts"]) == {"8001/tcp", "8002/tcp"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert details["Labels"]["org.opencontainers.image.version"] == project["version"]


def test_contents(image, root):
    assert not list((root / "pipelines").iterdir())
    assert not [*root.glob("usr/bin/*g++*"), *root.glob("usr/bin/*gcc*")]
    installed = {
        f"{canonicalize_name(package.name)}=={package.version}"
        for package in distributions(path=[str(root / "opt/lodserve/lib")])
        if package.name != "lodserve"
    }
    assert installed <= set((ROOT / "deploy/image/constraints.txt").read_text().split("\n"))
    for extra in ("onnxruntime", "pyyaml", "tokenizers", "aiohttp", "orjson"):
        assert any(name.startswith(extra) for name in installed) == (image.target != "slim")
    for extra in ("openvino", "ncnn", "ai-edge-litert", "onnx", "tomlkit"):
        assert any(name.startswith(f"{extra}==") for name in installed) == (image.target == "full")


@pytest.mark.parametrize("image", ["default-arm64"], indirect=True)
def test_our_libraries_load_on_64k_pages_and_so_on_smaller_ones(root):
    libraries = list(root.glob("opt/lodserve/lib/lodserve*/**/*.so"))
    assert len(libraries) >= 3
    for library in libraries:
        headers = run("readelf", "--wide", "--file-header", "--program-headers", library)
        assert "AArch64" in headers
        segments = [line.split() for line in headers.splitlines() if line.split()[:1] == ["LOAD"]]
        assert segments
        for _, offset, address, *_, alignment in segments:
            assert int(alignment, 16) % 65536 == 0, library
            assert (int(address, 16) - int(offset, 16)) % 65536 == 0, library


@pytest.mark.parametrize("image", [f"default-{a}" for a in ARCHITECTURES], indirect=True)
def test_the_models_extra_works_and_nothing_lacks_bytecode(image):
    image.run_python("""
import io, os, sys, numpy, onnxruntime, onnxruntime.datasets, PIL.Image, lodserve_server.server
import lodserve_server.transports.http.server, tokenizers, yaml

model = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
assert numpy.allclose(model.run(None, {"x": numpy.zeros((3, 4, 5), "f")})[0], 0.5)
PIL.Image.new("RGB", (8, 4)).save(jpeg := io.BytesIO(), "JPEG")
assert numpy.asarray(PIL.Image.open(jpeg)).shape == (4, 8, 3)
assert yaml.safe_load("names: [cat]") == {"names": ["cat"]}

cached = [getattr(module.__spec__, "cached", None) for module in list(sys.modules.values())
          if getattr(module, "__spec__", None)]
missing = [path for path in cached if path and not os.path.exists(path)]
# The one module named after the machine is not in a cross build's bytecode.
assert not [path for path in missing if "_sysconfigdata" not in path], missing
""")


TEXT_PIPELINE = """
inputs.Texts = "string"
steps.tokens = { tokenizer = "tokenizer.json", input = "Texts" }
steps.model = { model = "model.onnx", input = "tokens.input_ids", sequence_axis = 1 }
outputs.Out = "model"
"""
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "a": 1, "cat": 2}},
}
EMBED = """
import os, sys
from lodserve_server import load_pipeline

assert not any(os.access(folder, os.W_OK) for folder in ("/", "/tmp", "/var/tmp"))
sys.executable = os.environ.get("EMULATED_PYTHON", sys.executable)
embed = load_pipeline("/pipelines/embed")
assert "/pipelines" not in open("/proc/self/maps").read()
print(embed.run({"Texts": ["cat a", "cat"]})["Out"].data.tolist())
"""


@pytest.mark.parametrize("image", [f"default-{a}" for a in ARCHITECTURES], indirect=True)
def test_a_tokenizer_feeds_a_model_with_external_weights(image, tmp_path):
    table = np.arange(3 * 2048, dtype=np.float32).reshape(3, -1)
    ports = {"ids": ("int64", ["N", "L"])}, {"y": ("float32", ["N", "L", 2048])}
    model = onnx_model([("Gather", ["table", "ids"], "y", {})], *ports, table=table)
    pipelines = tmp_path / "pipelines"
    embed = write_pipeline(pipelines / "embed", TEXT_PIPELINE, tokenizer_json=json.dumps(TOKENIZER))
    onnx.save(
        onnx.load_from_string(model), embed / "model.onnx", save_as_external_data=True, location="w"
    )
    flags = [f"--volume={pipelines}:/pipelines:ro"]
    if image.emulated:
        # A load starts a second Python, which the kernel can run only through qemu.
        (pipelines / "python").write_text(
            f"#!/qemu {image.python[-1]}\n"
            "import runpy, sys; runpy.run_path(sys.argv[-1], run_name='__main__')"
        )
        flags.append("--env=EMULATED_PYTHON=/pipelines/python")
    run("chmod", "--recursive", "a+rx", pipelines)
    np.testing.assert_array_equal(json.loads(image.run_python(EMBED, *flags)), table[[2, 1, 2]])


CALL = """
import sys, urllib.request
from lodserve import Client, Tensor

with Client(sys.argv[1]) as client:
    out = client.run("sequence_softmax", {"X": Tensor([1.0, 2.0, 5.0], lod=[[0, 2, 3]])})
assert b"lodserve_requests_total" in urllib.request.urlopen(sys.argv[2], timeout=30).read()
print(out["Out"].data.ravel().tolist())
"""


@pytest.mark.parametrize(
    "image", [f"{t}-{a}" for a in ARCHITECTURES for t in ("default", "slim")], indirect=True
)
def test_serves_on_one_cpu_and_stops(image, network):
    cpu = max(os.sched_getaffinity(0))
    port = 8001 if image.target == "default" else 9001
    flags = [f"--network=ns:/run/netns/{network[0]}", f"--cpuset-cpus={cpu}"]
    container = image.serve(*flags, *([] if port == 8001 else [f"--env=LODSERVE_PORT={port}"]))

    reply = run_client(network, CALL, f"{SERVER_IP}:{port}", f"http://{SERVER_IP}:8002/metrics")
    np.testing.assert_allclose(reply, [1 / (1 + np.e), np.e / (1 + np.e), 1], rtol=1e-6)
    assert ":8000" not in run("ip", "netns", "exec", network[0], "ss", "-Hltn")

    threads = Path(f"/proc/{inspect(container)['State']['Pid']}/task").glob("*/status")
    statuses = [dict(re.findall(r"(\w+):\t(.*)", path.read_text())) for path in threads]
    workers = [status for status in statuses if status["Name"].startswith("lodserve-w")]
    assert [worker["Cpus_allowed_list"] for worker in workers] == [str(cpu)]
    assert workers[0]["Uid"].split() == ["10001"] * 4

    if not image.emulated:
        run("podman", "healthcheck", "run", container)
    run("podman", "stop", "--time=30", container)
    assert inspect(container)["State"]["ExitCode"] == 0, logs(container)


CALL_BY_HTTP = """
import sys
from urllib.request import urlopen

assert b"<title>" in urlopen(sys.argv[1], timeout=60).read()
assert urlopen(f"{sys.argv[1]}/console/main.js", timeout=60).read()
print(urlopen(f"{sys.argv[1]}/v1/run/softmax", b"[3.0, 3.0]", timeout=60).read().decode())
"""


@pytest.mark.parametrize("image", [f"default-{a}" for a in ARCHITECTURES], indirect=True)
def test_serves_http_and_the_console_if_given_a_port(image, network):
    container = image.serve(
        f"--network=ns:/run/netns/{network[0]}", "--env=LODSERVE_HTTP_PORT=8000"
    )
    reply = run_client(network, CALL_BY_HTTP, f"http://{SERVER_IP}:8000")
    assert reply["outputs"]["Out"]["data"] == [0.5, 0.5]
    run("podman", "stop", "--time=30", container)
    assert inspect(container)["State"]["ExitCode"] == 0, logs(container)


DOUBLING = {
    "onnxruntime": 'model = "model.onnx"',
    "openvino": 'model = "model.onnx"\nruntime = "openvino"',
    "ncnn": 'model = "model.param"',
    "litert": 'model = "model.tflite"',
}
DOUBLING_PIPELINE = """
inputs.X = {{ type = "float32", shape = [1, 2] }}
outputs.Out = "model"
[steps.model]
input = "X"
{}
"""
DOUBLING_NCNN = "7767517\n2 2\nInput x 0 1 x 0=2\nBinaryOp twice 1 1 x y 0=2 1=1 2=2.0\n"
CALL_EACH = """
import sys
from lodserve import Client

with Client(sys.argv[1]) as client:
    print([client.run(name, {"X": [[1.5, -4.0]]})["Out"].data.tolist() for name in sys.argv[2:]])
"""


@pytest.mark.parametrize("image", [f"full-{a}" for a in ARCHITECTURES], indirect=True)
def test_serves_a_model_on_each_runtime(image, network, tmp_path):
    pipelines = tmp_path / "pipelines"
    files = {"model_onnx": scaling_model(2), "model_param": DOUBLING_NCNN, "model_bin": b""}
    for runtime, keys in DOUBLING.items():
        write_pipeline(pipelines / runtime, DOUBLING_PIPELINE.format(keys), **files)
    x, y = (tensor(name, "float32", [1, 2]) for name in "xy")
    two = tensor("two", "float32", [1], data=[2])
    write_model(pipelines / "litert/model.tflite", "MUL", [x, two, y])
    run("chmod", "--recursive", "a+rx", pipelines)

    container = image.serve(
        f"--network=ns:/run/netns/{network[0]}", f"--volume={pipelines}:/pipelines:ro"
    )
    replies = run_client(network, CALL_EACH, f"{SERVER_IP}:8001", *DOUBLING)
    assert replies == [[[3, -8]]] * len(DOUBLING), logs(container)
    run("podman", "stop", "--time=30", container)
    assert inspect(container)["State"]["ExitCode"] == 0, logs(container)


@pytest.mark.parametrize("image", [f"full-{ARCHITECTURES[0]}"], indirect=True)
def test_the_libraries_of_tune_import(image):
    image.run_python(
        "import onnx, onnxruntime.quantization, tomlkit", "--env=ORT_DISABLE_TELEMETRY=1"
    )
