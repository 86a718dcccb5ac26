"""`bytes_to_open` against the real peak of a load, in a process of its own."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from support.pipelines import onnx_model, scaling_model

MIB = 1 << 20
MEASURE = """
import os, re, sys
from pathlib import Path
from lodserve_server.machine.allocator import keep_large_blocks, release_free_memory
from lodserve_server.runtimes.onnx_session import bytes_to_open
from lodserve_server.runtimes.opening import open_model

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

keep_large_blocks()
open_model(Path(sys.argv[1]))
last_block = [bytearray(8 << 20) for _ in range(int(sys.argv[3]))][-1:]
release_free_memory()
path = Path(sys.argv[2])
estimate = bytes_to_open(path)
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
model = open_model(path)
release_free_memory()
print([estimate, status("VmHWM") - before, status("VmRSS") - before])
"""


@pytest.mark.parametrize(
    ("operator", "shape", "dtype", "is_external", "gaps"),
    [
        ("MatMul", (1024, 1024), "float32", True, 0),
        ("MatMul", (1024, 1024), "float32", False, 12),
        ("MatMul", (1024, 1024), "float16", False, 0),
        ("Conv", (320, 320, 3, 3), "float32", True, 0),
    ],
)
def test_a_load_stays_within_its_estimate(operator, shape, dtype, is_external, gaps, tmp_path):
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.random(shape, np.float32).astype(dtype) for i in range(8)}
    nodes = [(operator, [f"x{i}", f"w{i}"], f"x{i + 1}", {}) for i in range(8)]
    port = (dtype, ["N", shape[1], "H", "W"][: len(shape)])
    model = onnx_model(nodes, {"x0": port}, {"x8": (dtype, None)}, **weights)
    small, path = tmp_path / "small.onnx", tmp_path / "model.onnx"
    small.write_bytes(scaling_model(2))
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=is_external)

    command = [sys.executable, "-c", MEASURE, small, path, str(gaps)]
    estimate, peak, resident = json.loads(subprocess.check_output(command))
    as_float32 = 4 * sum(array.size for array in weights.values())
    assert peak <= estimate <= 2.6 * as_float32 + 8 * MIB
    assert resident <= as_float32 + 4 * MIB
    if operator == "MatMul" and not gaps:
        assert peak <= len(model) + (8 * MIB if dtype == "float32" else as_float32 + 8 * MIB)
