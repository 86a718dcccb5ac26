from lodserve_proto.v1.inference_pb2 import StatusResponse, Temperature
from lodserve_server.transports.board_status import board_status


def test_the_status_has_a_boards_memory_and_heat(tmp_path):
    for name, text in {
        "proc/meminfo": "MemTotal: 4096 kB\nMemAvailable: 1024 kB\n",
        "sys/class/thermal/thermal_zone0/temp": "61500\n",
        "sys/class/thermal/thermal_zone0/type": "soc-thermal\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    status = StatusResponse(**board_status(tmp_path))
    assert (status.memory_used_bytes, status.memory_limit_bytes) == (3 << 20, 4 << 20)
    assert status.temperatures == [
        Temperature(zone="thermal_zone0", type="soc-thermal", celsius=61.5)
    ]


def test_a_server_reports_its_memory(client):
    status = client.status()
    assert 1 << 20 < status.resident_bytes < status.memory_limit_bytes
