"""Installs each peer into an environment of its own, from its dependency group."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[3]
REPORTED = ("nvidia-pytriton", "mlserver", "numpy", "onnxruntime", "pillow")


class Unavailable(Exception):
    """Why a server cannot run on this host."""


def environment(peer):
    folder = ROOT / "build/peers" / peer
    if failure := _install(folder, f"bench-{peer}"):
        raise Unavailable(failure)
    return folder


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))


def versions(folder):
    installed = distributions(path=[str(site_packages(folder))])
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
    print(f"Installing {group} into {folder.relative_to(ROOT)}", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    command = [*pip, "--python", folder / "bin/python", "install", "--quiet", "--group", group]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        return f"pip cannot install {group}: {done.stderr.strip().splitlines()[-1]}"
    stamp.write_text(wanted)
