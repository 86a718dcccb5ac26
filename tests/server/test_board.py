from lodserve_server.machine import sensors
from support.board import V2_MOUNT, make_cgroups, make_hot_board, v1_mount, write

MEMINFO = {"proc/meminfo": "MemTotal:    4000 kB\nMemFree:  10 kB\nMemAvailable:   3000 kB"}


def test_a_bare_system_gives_nothing(tmp_path):
    assert sensors.throttling(tmp_path) is None
    assert sensors.cpu_clock_hertz(0, tmp_path) is None
    assert sensors.temperatures(tmp_path) == []
    assert sensors.memory(tmp_path) is None


def test_cgroup_v2(tmp_path):
    make_hot_board(tmp_path)
    write(tmp_path, MEMINFO)
    assert sensors.throttling(tmp_path) == (40, 10, 1.5)
    assert sensors.memory(tmp_path) == (950_000, 1000_000)


def test_cgroup_v1_with_the_limits_on_a_parent(tmp_path):
    files = {
        "cpu/pod/cpu.stat": "nr_periods 8\nnr_throttled 2\nthrottled_time 250000000",
        "cpu/pod/app/cpu.stat": "nr_periods 0\nnr_throttled 0\nthrottled_time 0",
        "memory/pod/memory.limit_in_bytes": 5000,
        "memory/pod/memory.usage_in_bytes": 4000,
        "memory/pod/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        "memory/pod/app/memory.limit_in_bytes": 9223372036854771712,
        "memory/pod/app/memory.usage_in_bytes": 100,
    }
    mounts = [v1_mount("cpu"), v1_mount("memory")]
    make_cgroups(tmp_path, ["2:memory:/pod/app", "1:cpu:/pod/app"], mounts, files)
    assert sensors.throttling(tmp_path) == (8, 2, 0.25)
    assert sensors.memory(tmp_path) == (3500, 5000)


def test_without_limits_the_machine_is_the_limit(tmp_path):
    files = {"cpu.stat": "usage_usec 9", "memory.max": "max", "memory.current": 7}
    make_cgroups(tmp_path, ["0::/"], [V2_MOUNT], files)
    write(tmp_path, MEMINFO)
    assert sensors.throttling(tmp_path) is None
    assert sensors.memory(tmp_path) == (1000 * 1024, 4000 * 1024)


def test_the_hardware_clock_wins_where_it_is_known(tmp_path):
    folder = tmp_path / "sys/devices/system/cpu/cpu3/cpufreq"
    write(folder, {"scaling_cur_freq": 1800_000, "cpuinfo_cur_freq": "<unknown>"})
    assert sensors.cpu_clock_hertz(3, tmp_path) == 1.8e9
    write(folder, {"cpuinfo_cur_freq": 600_000})
    assert sensors.cpu_clock_hertz(3, tmp_path) == 0.6e9


def test_silent_thermal_zones_are_left_out(tmp_path):
    for number, text in enumerate([61250, "", -256000, -5000]):
        write(tmp_path / f"sys/class/thermal/thermal_zone{number}", {"type": "soc", "temp": text})
    want = [("thermal_zone0", "soc", 61.25), ("thermal_zone3", "soc", -5)]
    assert sensors.temperatures(tmp_path) == want
