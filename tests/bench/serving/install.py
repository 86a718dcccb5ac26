"""Installs each peer into an environment of its own, from its dependency group."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from bench import data
from bench.gaps import Unavailable

ROOT = Path(__file__).parents[3]
REPORTED = (
    *("nvidia-pytriton", "tritonclient", "mlserver", "grpcio", "numpy"),
    *("onnxruntime", "openvino", "opencv-python-headless", "pillow"),
)


def environment(peer):
    folder = data.CACHE / "peers" / f"{peer}-{sysconfig.get_python_version()}"
    if failure := _install(folder, f"bench-{peer}"):
        raise Unavailable(failure)
    return folder


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def versions(folder=None):
    """Those in a peer's environment, or else in ours."""
    installed = distributions(path=[str(site_packages(folder))] if folder else sys.path)
    found = {each.name.lower().replace("_", "-"): each.version for each in installed}
    return ", ".join(f"{name} {found[name]}" for name in REPORTED if name in found)


def triton_home(folder):
    """The real server inside PyTriton, with the Python backend's stub for this Python."""
    home = site_packages(folder) / "pytriton/tritonserver"
    version = sysconfig.get_python_version()
    stub = home / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise Unavailable(f"PyTriton has no Python backend for Python {version}")
    if not (home / "backends/python" / stub.name).exists():
        shutil.copy(stub, home / "backends/python")
    return home


@cache
def _install(folder, group):
    """Gives the reason if it fails."""
    wanted = str(tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"][group])
    stamp = folder / ".installed"
    if stamp.exists() and stamp.read_text() == wanted:
        return None
    print(f"Installing {group} into {folder}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    command = [*pip, "--python", folder / "bin/python", "install", "--quiet", "--group", group]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        return f"pip cannot install {group}: {done.stderr.strip().splitlines()[-1]}"
    stamp.write_text(wanted)
