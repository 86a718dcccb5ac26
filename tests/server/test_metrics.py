import pytest

import lodserve
from lodserve_server import version
from support.server import Server


@pytest.fixture(scope="module")
def used():
    with Server() as server, lodserve.Client(server.address) as client:
        server.timings = [client.run("softmax", {"X": [1.0] * 500}).timings for _ in range(3)]
        for name in ("softmax", "secret-name", "another-name"):
            with pytest.raises(lodserve.LodserveError):
                client.run(name, {})
        yield server


def test_calls_are_counted_by_target_and_code(used):
    assert used.metric("lodserve_requests_total", target="softmax", code="OK") == 3
    assert used.metric("lodserve_requests_total", target="softmax", code="INVALID_ARGUMENT") == 1
    assert used.metric("lodserve_requests_total", target="(unknown)", code="NOT_FOUND") == 2
    assert used.metric("lodserve_requests_total") == 6
    assert 'lodserve_requests_total{code="OK",target="crop"} 0' in used.scrape()
    assert "secret-name" not in used.scrape()


@pytest.mark.parametrize("stage", ["decode", "queue", "compute", "encode"])
def test_a_stage_histogram_holds_the_timings_of_the_replies(used, stage):
    name, spent = "lodserve_stage_duration_seconds", [getattr(t, stage) for t in used.timings]
    assert used.metric(f"{name}_sum", stage=stage) == pytest.approx(sum(spent))
    for bound in ("2.5e-05", "0.0001", "10.0", "+Inf"):
        want = sum(seconds <= float(bound) for seconds in spent)
        assert used.metric(f"{name}_bucket", target="softmax", stage=stage, le=bound) == want


def test_load_workers_and_the_process_are_exported(used):
    assert used.metric("lodserve_request_duration_seconds_count", target="softmax") == 3
    assert 12_000 < used.metric("lodserve_received_bytes_total") < 12_400
    assert 6_000 < used.metric("lodserve_sent_bytes_total") < 6_400
    assert used.metric("lodserve_in_flight_requests") == 0
    assert used.metric("lodserve_worker_busy_seconds_total") > 0
    assert used.metric("lodserve_build_info", version=version()) == 1
    assert used.metric("lodserve_core_plan_info", choice="auto") == 1


def test_an_idle_server_takes_at_most_90_mb(used):
    assert 0 < used.metric("process_resident_memory_bytes") <= 90e6
