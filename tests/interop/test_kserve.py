"""KServe's own clients, unmodified. The detector's expected results are model-labelled."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.detect import install_detect
from support.server import Server


def test_its_rest_and_grpc_clients_get_detections(tmp_path, workloads):
    install_detect(tmp_path, workloads)
    command = [os.environ["LODSERVE_TEST_KSERVE"], Path(__file__).with_name("kserve_client.py")]
    with Server("--pipelines", tmp_path, "--http-port", 0) as server:
        printed = subprocess.check_output(
            [*command, server.http_url, server.address, workloads / "coffee.jpg"],
            env=os.environ | {"OTEL_SDK_DISABLED": "true"},
        )
    report = json.loads(printed)
    assert report["probes"] == [[True, True, True, False]] * 2
    expected = {
        "id": "photo-1",
        "labels": ["cup", "diningtable"],
        "lod": [0, 2],
        "scores": pytest.approx([0.783, 0.647], abs=6e-4),
    }
    assert report["found"] == dict.fromkeys(["json", "binary", "raw", "contents"], expected)
