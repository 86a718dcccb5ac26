import json
import logging
import re
import subprocess
import sys

import grpc
import pytest

import lodserve
from lodserve_proto.v1.inference_pb2 import RunRequest
from lodserve_server.context import CallContext
from lodserve_server.logs import BURST_LINES, SECONDS_PER_LINE, FloodFilter
from support.server import LODSERVE, Server, wait_until

WITH_A_BUG = """
import sys
from lodserve_server.calls.catalog import Catalog
def find(self, name, find=Catalog.find):
    if name == "chatty":
        print("a library's\\nremark", file=sys.stderr)
    return 1 / 0 if name == "bug" else find(self, name)
Catalog.find = find
import lodserve_server.__main__
"""
BUGGY = [sys.executable, "-c", WITH_A_BUG]


@pytest.fixture(scope="module")
def text():
    with Server(command=BUGGY) as server:
        yield server


def fail(server, target, call_id=None):
    """Returns the error's message."""
    metadata = [("x-request-id", call_id)] if call_id else []
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/lodserve.v1.InferenceService/Run")(
            RunRequest(target=target).SerializeToString(), metadata=metadata
        )
    return caught.value.details()


def test_a_failure_gets_one_line_and_a_success_none(text):
    before = text.output()
    with lodserve.Client(text.address) as client:
        client.run("softmax", {"X": [1.0]})
    fail(text, "softmax", 'a "b" code=OK')
    (line,) = wait_until(lambda: text.output().removeprefix(before)).splitlines()
    want = r'WARNING call failed request_id="a \"b\" code=OK" target=softmax code=INVALID_ARGUMENT'
    assert want in line


def test_a_flood_is_cut_short_and_hides_no_internal_error(text):
    with lodserve.Client(text.address) as client:
        for _ in range(4 * BURST_LINES):
            with pytest.raises(lodserve.NotFoundError):
                client.run("no\nsuch", {})
    assert BURST_LINES <= text.output().count("code=NOT_FOUND") < 2 * BURST_LINES
    call_id = re.search(r"\(request id (\w{16})\)$", fail(text, "bug"))[1]
    wait_until(lambda: call_id in text.output())
    line = text.output().splitlines()[-1]
    assert f"ERROR call failed request_id={call_id} " in line
    assert "ZeroDivisionError" in line


def test_after_a_flood_the_next_line_counts_what_was_left_out():
    flood = FloodFilter()
    times = [0] * (BURST_LINES + 7) + [SECONDS_PER_LINE] * 2
    records = [logging.makeLogRecord({"created": time}) for time in times]
    passed = list(filter(flood.filter, records))
    assert len(passed) == BURST_LINES + 1
    assert passed[-1].fields == {"suppressed": 7}


def test_a_callers_id_is_cut_and_escaped():
    call = CallContext(metadata=lambda: [("x-request-id", "a\n\x1b" + "b" * 99)])
    assert call.id == r"a\n\x1b" + "b" * 57


def test_with_json_every_line_is_json():
    with Server("--log-format", "json", "--log-level", "debug", command=BUGGY) as server:
        with lodserve.Client(server.address) as client:
            client.run("softmax", {"X": [1.0]})
        assert fail(server, "bug", "cam-2").endswith("(request id cam-2)")
        fail(server, "chatty")
        assert server.stop() == 0
        start, success, failure, *rest = map(json.loads, server.output().splitlines())
    assert start["workers"][0]["name"] == "lodserve-w0"
    assert (success["level"], success["target"], success["code"]) == ("debug", "softmax", "OK")
    assert (failure["request_id"], failure["code"]) == ("cam-2", "INTERNAL")
    assert "ZeroDivisionError" in failure["traceback"]
    assert {"stopping", "a library's\nremark"} <= {event["message"] for event in rest}


def test_with_json_a_failed_start_is_json():
    command = [*LODSERVE, "serve", "--log-format", "json", "--cores", "fast"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "fast" in json.loads(failed.stdout + failed.stderr)["message"]
