"""Records a release in a new folder here, named after its version. Needs buf on the PATH.

In the release's checkout: PYTHONPATH=tests .venv/bin/python -m released.record
"""

import json
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from lodserve_server.cli.tensor_files import save
from released import samples, stand_ins
from released.surface import surface
from support.server import LODSERVE


def record(folder):
    folder.mkdir()
    protocol = folder / "protocol.binpb"
    subprocess.run(["buf", "build", "proto", "--exclude-source-info", "-o", protocol], check=True)
    _write_json(folder / "surface.json", surface())
    for suffix in ("npz", "json"):
        save(folder / f"tensors.{suffix}", samples.tensors())
    _write_pipelines(folder / "pipelines")
    _write_json(folder / "answers.json", samples.answers(folder / "pipelines"))


def _write_pipelines(folder):
    for name, files in stand_ins.files().items():
        shutil.copytree(
            Path("deploy/pipelines", name),
            folder / name,
            ignore=shutil.ignore_patterns("*.onnx*", *files),
        )
        for file, content in files.items():
            (folder / name / file).write_bytes(content)
    for name, source, *flags in [
        ("init_image", "classify"),
        ("init_raw", "classify", "--raw"),
        ("init_tokens", "rerank"),
    ]:
        model = folder / source / "model.onnx"
        subprocess.run([*LODSERVE, "init", model, folder / name, *flags], check=True)


def _write_json(path, entries):
    """One entry on each line, so that a change is easy to review."""
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(__file__).with_name(version("lodserve")))
