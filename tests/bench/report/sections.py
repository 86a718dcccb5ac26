"""The sections of the report. Each is a process of its own, so a crash loses no other."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.gaps import without_paths

ROOT = Path(__file__).parents[3]
PEERS_VENV = ROOT / ".venv-bench"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
LIMIT_SECONDS = 3600  # A slow board may also have to install the peers.


@dataclass
class Section:
    title: str
    command: list
    env: dict

    def run(self):
        """Gives its Markdown and its results. Raises if it ends without results."""
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
            file = Path(folder, "results.json")
            command = [*self.command, "--json", file]
            with subprocess.Popen(command, stdout=output, env=os.environ | self.env) as process:
                try:
                    process.wait(LIMIT_SECONDS)
                except subprocess.TimeoutExpired:
                    process.terminate()
                    raise
            if not (file.exists() and file.stat().st_size):
                raise RuntimeError(f"it ended with status {process.returncode} and no results")
            output.seek(0)
            return without_paths(output.read()), json.loads(file.read_text())


def all_sections(isa, quick):
    has_peers = all((PEERS_VENV / stamp).exists() for stamp in (".group-bench", ".built"))

    def serving(title, pattern):
        flags = ["--rounds", "1", "--seconds", "0.02"] if quick else []
        return Section(title, [sys.executable, "-m", "bench.serving", pattern, *flags], {})

    def bench(title, parts, *flags, rounds=15):
        python = PEERS_VENV / "bin/python" if has_peers else sys.executable
        flags = [
            *flags,
            *(f"--part={part}" for part in parts),
            f"--rounds={1 if quick else rounds}",
        ]
        return Section(title, [python, "-m", "bench", *flags], ONE_THREAD)

    narrower = [
        "--isa=avx2",
        "softmax",
        r"^matrix_nms, \w+, \w+ 1$",
        "post-proc|^decode_masks|NV12",
    ]
    return [
        serving("Serving", "^(?!HTTP|idle|pinning)"),
        serving("HTTP", "^HTTP"),
        serving("At rest", "idle"),
        serving("What pinning buys", "pinning"),
        bench("A photo in, detections out", ["detect"], rounds=25),
        bench("Frames", ["frames"], rounds=25),
        bench("Two cores for one call", ["cores"]),
        bench("Text", ["batching", "read"], rounds=9),
        bench("Transports", ["shared_memory", "stream", "latest"]),
        *([bench("AVX2", ["kernels"], *narrower, rounds=10)] if isa == "avx512" else []),
        bench("Kernels", ["kernels"], rounds=10),
        bench("What `run` adds", ["overhead"]),
        bench("Two workers for one job", ["workers"]),
    ]
