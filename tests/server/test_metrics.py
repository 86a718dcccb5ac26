from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import lodserve
from lodserve_server.about import version
from lodserve_server.metrics.board import BoardCollector
from support.board import command_on, make_hot_board
from support.metrics import documented_metrics, exported_metrics
from support.pipelines import write_pipeline
from support.server import Server, wait_until
from support.slow import slow_call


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


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    make_hot_board(root := tmp_path_factory.mktemp("board"))
    pipeline = (
        'inputs.X = "float32"\nsteps.soft = { op = "softmax", X = "X" }\noutputs.Out = "soft"'
    )
    write_pipeline(root / "pipelines/soft", pipeline)
    flags = ["--max-message-size", "4MiB", "--pipelines", root / "pipelines"]
    with Server(*flags, command=command_on(root)) as server:
        with lodserve.Client(server.address) as client:
            client.run("soft", {"X": [1.0]})
        yield server


def test_unary_rpcs_are_counted(used):
    run = {"grpc_service": "lodserve.v1.InferenceService", "grpc_method": "Run"}
    for name, want in {"started": 6, "msg_received": 6, "msg_sent": 3, "handled": 6}.items():
        assert used.metric(f"grpc_server_{name}_total", grpc_type="unary", **run) == want
    for code, want in {"OK": 3, "InvalidArgument": 1, "NotFound": 2}.items():
        assert used.metric("grpc_server_handled_total", grpc_code=code, **run) == want


def test_streams_are_counted():
    with Server() as server, grpc.insecure_channel(server.address) as channel:
        requests = iter([ServerReflectionRequest(list_services="")])
        assert len(list(ServerReflectionStub(channel).ServerReflectionInfo(requests))) == 1
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        next(watch)
        wait_until(lambda: server.metric("grpc_server_msg_sent_total", grpc_method="Watch"))
        watch.cancel()
        for kind, code in [("bidi_stream", "OK"), ("server_stream", "Canceled")]:
            labels = {"grpc_type": kind, "grpc_code": code}
            wait_until(lambda of=labels: server.metric("grpc_server_handled_total", **of) == 1)
            for name in ("started", "msg_received", "msg_sent"):
                assert server.metric(f"grpc_server_{name}_total", grpc_type=kind) == 1


def test_an_expired_call_and_an_oversized_one_are_both_counted(hot):
    with lodserve.Client(hot.address) as client:
        with pytest.raises(lodserve.TooLargeError):
            client.run(*slow_call())
        with pytest.raises(lodserve.DeadlineExceededError):
            client.run(*slow_call(200_000), timeout=1)
    wait_until(lambda: hot.metric("grpc_server_handled_total", grpc_method="Run") == 3)
    assert hot.metric("grpc_server_started_total", grpc_method="Run") == 3
    assert hot.metric("grpc_server_handled_total", grpc_code="DeadlineExceeded") == 1
    assert hot.metric("lodserve_requests_total") == 3


def test_the_state_of_the_board_is_exported(hot):
    assert hot.metric("lodserve_cpu_periods_total") == 40
    assert hot.metric("lodserve_cpu_throttled_periods_total") == 10
    assert hot.metric("lodserve_cpu_throttled_seconds_total") == 1.5
    assert hot.metric("lodserve_worker_clock_hertz", worker="lodserve-w0") == 0.6e9
    assert hot.metric("lodserve_worker_max_clock_hertz", worker="lodserve-w0") == 2.4e9
    assert hot.metric("lodserve_temperature_celsius", type="soc-thermal") == 86.5
    assert hot.metric("lodserve_memory_used_bytes") == 950_000
    assert hot.metric("lodserve_memory_limit_bytes") == 1000_000


def test_what_the_system_lacks_has_no_series(tmp_path):
    worker = SimpleNamespace(name="lodserve-w0", cpu=0)
    assert list(BoardCollector(lambda: [worker], tmp_path).collect()) == []


def test_the_reference_lists_exactly_the_exported_metrics_and_labels(hot):
    # tests/http checks HTTP's, which need its extra.
    documented = {k: v for k, v in documented_metrics().items() if "_http_" not in k}
    assert documented == exported_metrics(hot)
