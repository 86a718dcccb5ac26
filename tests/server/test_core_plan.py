import os

import pytest

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.machine.cgroup import controller_folders, cpu_quota
from lodserve_server.machine.core_plan import Core, format_cpus, plan_cores
from support.board import V2_MOUNT, make_cgroups, v1_mount, write

# (capacity, MHz) of each CPU.
BOARDS = {
    "rk3588": [(405, 1800)] * 4 + [(1003, 2304)] * 2 + [(1024, 2352)] * 2,
    "rk3588, no capacities": [(None, 1800)] * 4 + [(None, 2256)] * 2 + [(None, 2400)] * 2,
    "rk3399": [(381, 1416)] * 4 + [(1024, 1800)] * 2,
    "rk3399, default capacities": [(1024, 1416)] * 4 + [(1024, 1800)] * 2,
    "pi4": [(1024, 1500)] * 4,
    "pi5": [(1024, 2400)] * 4,
    "orin": [(1024, 1510)] * 6,
    "one prime core": [(300, 1800)] * 4 + [(800, 2400)] * 3 + [(1024, 2840)],
    "one clock, two designs": [(500, 1800)] * 2 + [(1024, 1800)] * 2,
    "virtual machine": [(None, None)] * 2,
}
CPUS = "sys/devices/system/cpu"


def make_board(root, name):
    for cpu, (capacity, mhz) in enumerate(BOARDS[name]):
        if capacity:
            write(root, {f"{CPUS}/cpu{cpu}/cpu_capacity": capacity})
        if mhz:
            write(root, {f"{CPUS}/cpu{cpu}/cpufreq/cpuinfo_max_freq": mhz * 1000})
    return range(len(BOARDS[name]))


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


def make_unreadable(path):
    path.unlink()
    path.mkdir()


def chosen(plan):
    return format_cpus(core.cpu for core in plan.cores)


@pytest.mark.parametrize(
    ("board", "auto", "big", "little", "everything"),
    [
        ("rk3588", "4-7", "4-7", "0-3", "0-7"),
        ("rk3588, no capacities", "4-7", "4-7", "0-3", "0-7"),
        ("rk3399", "4-5", "4-5", "0-3", "0-5"),
        ("rk3399, default capacities", "4-5", "4-5", "0-3", "0-5"),
        ("pi4", "0-3", "0-3", "0-3", "0-3"),
        ("pi5", "0-3", "0-3", "0-3", "0-3"),
        ("orin", "0-5", "0-5", "0-5", "0-5"),
        ("one prime core", "4-7", "7", "0-3", "0-7"),
        ("one clock, two designs", "2-3", "2-3", "0-1", "0-3"),
        ("virtual machine", "0-1", "0-1", "0-1", "0-1"),
    ],
)
def test_named_choices(tmp_path, board, auto, big, little, everything):
    cpus = make_board(tmp_path, board)
    for choice, expected in {"auto": auto, "big": big, "little": little, "all": everything}.items():
        plan = plan_cores(choice, root=tmp_path, allowed=cpus)
        assert (plan.choice, chosen(plan), plan.quota) == (choice, expected, None)
        assert f"({expected})" in plan.reason


def test_a_list_keeps_each_cores_class(tmp_path):
    plan = plan_cores("6, 2-3,3", root=tmp_path, allowed=make_board(tmp_path, "rk3588"))
    assert plan.cores[1:] == (Core(3, 1, 405, 1_800_000), Core(6, 0, 1024, 2_352_000))
    assert chosen(plan) == "2-3,6"
    assert [core.core_class for core in plan.allowed] == [1] * 4 + [0] * 4


def test_a_jetson_with_cores_off(tmp_path):
    cpus = make_board(tmp_path, "orin")
    for cpu in (4, 5):
        write(tmp_path, {f"{CPUS}/cpu{cpu}/online": 0})
        make_unreadable(tmp_path / f"{CPUS}/cpu{cpu}/cpufreq/cpuinfo_max_freq")
    assert chosen(plan_cores("auto", root=tmp_path, allowed=cpus)) == "0-3"
    with pytest.raises(InvalidArgumentError, match="may not use CPU 4:"):
        plan_cores("3-4", root=tmp_path, allowed=cpus)


def test_unreadable_files_fall_back_to_frequency_and_then_to_one_class(tmp_path):
    cpus = make_board(tmp_path, "rk3588")
    make_unreadable(tmp_path / f"{CPUS}/cpu5/cpu_capacity")
    assert chosen(plan_cores("auto", root=tmp_path, allowed=cpus)) == "4-7"
    write(tmp_path, {f"{CPUS}/cpu5/cpufreq/cpuinfo_max_freq": "<unknown>"})
    assert chosen(plan_cores("auto", root=tmp_path, allowed=cpus)) == "0-7"


@pytest.mark.parametrize(
    ("cpuset", "expected"), [({2, 3, 4, 5}, "4-5"), ({0, 1}, "0-1"), ({0, 1, 7}, "0-1,7")]
)
def test_a_cpuset_bounds_the_plan(tmp_path, cpuset, expected):
    make_board(tmp_path, "rk3588")
    plan = plan_cores("auto", root=tmp_path, allowed=cpuset)
    assert chosen(plan) == expected
    assert {core.cpu for core in plan.allowed} == cpuset


def test_the_default_is_this_process_on_this_machine():
    assert {core.cpu for core in plan_cores("all").allowed} == os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("choice", "quota", "expected", "remark"),
    [
        ("auto", 2.5, "6-7", "cut to 6-7 by a CPU quota of 2.5"),
        ("auto", 0.5, "6", "cut to 6 by a CPU quota of 0.5"),
        ("auto", 4, "4-7", "fastest class of cores (4-7)."),
        ("all", 5, "0,4-7", "cut to 0,4-7"),
        ("0-3", 2, "0-3", "quota of 2 will throttle 4 busy workers"),
    ],
)
def test_a_quota_keeps_the_fastest_cores(tmp_path, choice, quota, expected, remark):
    make_cgroups(tmp_path, ["0::/"], [V2_MOUNT], {"cpu.max": f"{int(quota * 50_000)} 50000"})
    plan = plan_cores(choice, root=tmp_path, allowed=make_board(tmp_path, "rk3588"))
    assert (chosen(plan), plan.quota) == (expected, quota)
    assert remark in plan.reason


CGROUPS = {
    "v2, no limit": (["0::/a"], [V2_MOUNT], {"a/cpu.max": "max 100000"}, None),
    "v2, a tighter parent": (
        ["0::/a/b/c"],
        [V2_MOUNT],
        {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "3000 1000"},
        1.5,
    ),
    "v2, outside its namespace": (["0::/../b"], [V2_MOUNT], {"cpu.max": "1000 1000"}, None),
    "v1, no limit": (["1:cpu:/"], [v1_mount("cpu")], v1_quota("cpu", -1), None),
    "v1, a tighter parent": (
        ["3:cpuset:/other", "2:cpu,cpuacct:/a/b"],
        [v1_mount("cpuset"), v1_mount("cpu,cpuacct")],
        v1_quota("cpu,cpuacct/a", 200_000) | v1_quota("cpu,cpuacct/a/b", 300_000),
        2,
    ),
    "v1, a container with no namespace": (
        [r"1:cpu:/machine/my\x2dbox"],
        [v1_mount("cpu", r"/machine/my\134x2dbox")],
        v1_quota("cpu", 50_000),
        0.5,
    ),
    "hybrid": (
        ["1:cpu:/a", "0::/b"],
        [V2_MOUNT.replace("fs/cgroup", "fs/cgroup/unified"), v1_mount("cpu")],
        v1_quota("cpu/a", 300_000),
        3,
    ),
    "not mounted": (["0::/"], [], {}, None),
    "nonsense": (["0::/", "?"], ["?", V2_MOUNT], {"cpu.max": "1 0"}, None),
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_the_quota_is_the_tightest_up_the_tree(tmp_path, layout):
    *description, expected = CGROUPS[layout]
    make_cgroups(tmp_path, *description)
    assert cpu_quota(tmp_path) == expected


def test_each_controller_has_its_own_folders(tmp_path):
    unified = V2_MOUNT.replace("fs/cgroup", "fs/cgroup/unified")
    make_cgroups(tmp_path, ["1:cpu:/a/b", "0::/c"], [unified, v1_mount("cpu")], {})
    top = tmp_path / "sys/fs/cgroup"
    assert controller_folders("cpu", tmp_path) == [top / "cpu/a/b", top / "cpu/a", top / "cpu"]
    assert controller_folders("memory", tmp_path) == [top / "unified/c", top / "unified"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        *((bad, "must be auto, big, little, all or a list") for bad in ["", "bug", "0,", "-1"]),
        ("0-" + "9" * 30, "must be auto"),
        ("3-1", "the range 3-1 runs backwards"),
        ("2-5,9", "may not use CPU 4-5,9: its affinity mask allows 0-3"),
    ],
)
def test_a_bad_choice_is_refused(tmp_path, choice, message):
    with pytest.raises(InvalidArgumentError, match=message):
        plan_cores(choice, root=tmp_path, allowed=range(4))


def test_format_cpus():
    assert format_cpus([6, 3, 0, 1, 2, 2, 8, 9]) == "0-3,6,8-9"
    assert format_cpus([]) == ""


@pytest.mark.parametrize(
    ("allowed", "cpus", "reason"),
    [
        ([0, 1, 2, 4], "2", "the listed cores (2), without CPU 3, which it may no longer use"),
        ([0, 4, 5], "4-5", "the fastest class of cores (4-5); none of the listed cores (2-3)"),
    ],
)
def test_a_running_server_keeps_what_is_left_of_its_list(tmp_path, allowed, cpus, reason):
    make_board(tmp_path, "rk3588")
    plan = plan_cores("2-3", root=tmp_path, allowed=allowed, strict=False)
    assert chosen(plan) == cpus
    assert reason in plan.reason
