"""The Node example, run as docs/protocol.md says."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def test_the_node_example_runs(server, tmp_path):
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Node and npm are not installed")
    shutil.copytree(DOCS / "examples/node", tmp_path / "docs/examples/node")
    commands = re.search(r"## Node.*?```sh\n(.*?)```", (DOCS / "protocol.md").read_text(), re.S)[1]
    output = subprocess.check_output(
        ["sh", "-ec", commands.replace("localhost:8001", server.address)],
        cwd=tmp_path,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        text=True,
    )
    call, first, failed, last = (json.loads(line) for line in output.splitlines()[-4:])
    assert call["data"] == pytest.approx([0.0900306, 0.2447285, 0.665241, 0.5, 0.5], abs=1e-6)
    assert call["lod"] == [0, 3, 5]
    assert first == last == {"data": [0.5, 0.5]}
    assert failed["code"] == "INVALID_ARGUMENT"
    assert "axis" in failed["message"]
