"""Files in /proc and /sys that are busy, broken or misleading."""

import json
import subprocess
import sys

from lodserve import Client
from lodserve_server.cli.checkup.box import hottest, read_box
from lodserve_server.machine import sensors
from lodserve_server.machine.core_plan import plan_cores
from support.board import command_on, write
from support.server import Server

# An empty, non-blocking pipe answers EAGAIN, as a Jetson Orin's powered-off thermal zone does.
BUSY = """
import os
from lodserve_server.machine import kernel_files
empty_pipe, _ = os.pipe2(os.O_NONBLOCK)
def open_busy(path, *args, **options):
    return open(os.dup(empty_pipe) if {name!r} in str(path) else path, *args, **options)
kernel_files.open = open_busy
"""
ALL_BUSY = [sys.executable, "-c", BUSY.format(name="/") + "import lodserve_server.__main__"]


def test_a_jetson_reports_only_its_real_temperatures(tmp_path):
    zones = [("cpu-thermal", 41500), ("gpu-thermal", 99000), ("PMIC-Die", 100000), ("", 30000)]
    for number, (kind, temp) in enumerate(zones):
        write(tmp_path / f"sys/class/thermal/thermal_zone{number}", {"type": kind, "temp": temp})
    (tmp_path / "sys/class/thermal/thermal_zone3/type").write_bytes(b"a\xff")
    *python, script = command_on(tmp_path)
    with Server(command=[*python, BUSY.format(name="zone1/temp") + script]) as server:
        lines = server.scrape().splitlines()
    assert [line for line in lines if line.startswith("lodserve_temperature")] == [
        'lodserve_temperature_celsius{type="cpu-thermal",zone="thermal_zone0"} 41.5',
        'lodserve_temperature_celsius{type="a?",zone="thermal_zone3"} 30.0',
    ]
    assert hottest(tmp_path) == 99


def test_the_server_works_when_every_file_is_busy():
    with Server(command=ALL_BUSY) as server, Client(server.address) as client:
        client.run("softmax", {"X": [1.0]})
        assert server.metric("lodserve_requests_total", code="OK") == 1
        assert "lodserve_memory_limit_bytes" not in server.scrape()


def test_doctor_and_bench_work_when_every_file_is_busy():
    for words in (["doctor"], ["bench", "softmax", "X=[1.0]", "--duration", "0.01"]):
        box = json.loads(subprocess.check_output([*ALL_BUSY, *words, "--json"]))["box"]
        assert (box["model"], box["celsius"], box["memory_limit_bytes"]) == (None, None, None)


def test_odd_entries_and_contents_are_left_out(tmp_path):
    files = {
        "sys/devices/system/cpu/cpu0.old/online": 1,
        "sys/class/thermal": "a file, which cannot be listed",
        "proc/meminfo": "MemTotal: 0 kB\nMemAvailable: 0 kB",
        "proc/cpuinfo/a-folder": "",
    }
    write(tmp_path, files)
    box = read_box(plan_cores("all", root=tmp_path, allowed=[1]), tmp_path)
    assert [cpu.cpu for cpu in box.cpus] == [1]
    assert (box.model, box.celsius, sensors.memory(tmp_path)) == (None, None, None)
