import dataclasses
import json

import numpy as np
import pytest
from click.testing import CliRunner

from lodserve import Tensor
from lodserve_kernels import isa
from lodserve_kernels.plan import Plan
from lodserve_kernels.registry import OPERATORS
from lodserve_server.cli import main
from lodserve_server.cli.checkup.advice import advise
from lodserve_server.cli.checkup.box import read_box
from lodserve_server.cli.checkup.cases import difference
from lodserve_server.cli.checkup.self_test import self_test
from lodserve_server.machine.core_plan import plan_cores
from support.board import V2_MOUNT, make_cgroups, write

# (capacity, MHz) of each CPU.
RK3588 = [(405, 1800)] * 4 + [(1024, 2352)] * 4
PI5 = [(1024, 2400)] * 4
CPU7 = "sys/devices/system/cpu/cpu7/cpufreq"
ZONE = "sys/class/thermal/thermal_zone0"
GROUP = "sys/fs/cgroup"


def examine(root, cpus, files=(), choice="auto", allowed=None):
    make_cgroups(root, ["0::/"], [V2_MOUNT], {})
    tree = {f"{ZONE}/temp": 55000}
    for cpu, (capacity, mhz) in enumerate(cpus):
        at = f"sys/devices/system/cpu/cpu{cpu}"
        tree[f"{at}/cpu_capacity"] = capacity
        tree[f"{at}/cpufreq/scaling_governor"] = "performance"
        tree[f"{at}/cpufreq/cpuinfo_max_freq"] = tree[f"{at}/cpufreq/scaling_max_freq"] = mhz * 1000
    write(root, tree | dict(files))
    plan = plan_cores(choice, root=root, allowed=allowed or range(len(cpus)))
    box = read_box(plan, root)
    return box, advise(dataclasses.replace(box, isa=box.supported_isas[0]), plan)


@pytest.mark.parametrize(
    ("setup", "topic", "words"),
    [
        ({"files": {f"{GROUP}/cpu.max": "200000 100000"}}, "quota", "--cpuset-cpus 4-5 rather"),
        ({"files": {f"{GROUP}/cpu.stat": "nr_periods 50\nnr_throttled 10"}}, "throttling", "20%"),
        ({"allowed": [0, 1]}, "cpuset", "--cpuset-cpus 4-7"),
        ({"choice": "little"}, "cores", "(4-7)"),
        ({"files": {f"{CPU7}/scaling_governor": "ondemand"}}, "governor", "cpupower -c 7 "),
        ({"files": {f"{CPU7}/scaling_max_freq": 1200000}}, "clock", "1200 of 2352 MHz"),
        ({"files": {f"{ZONE}/temp": 84200}}, "heat", "84 °C"),
        ({"files": {f"{GROUP}/memory.max": 100, f"{GROUP}/memory.current": 95}}, "memory", "95%"),
    ],
)
def test_each_trouble_gets_its_advice_alone(tmp_path, setup, topic, words):
    _, advice = examine(tmp_path, RK3588, **setup)
    assert list(advice) == [topic]
    assert words in advice[topic]


@pytest.mark.parametrize(
    "setup",
    [
        {"cpus": PI5},
        {"cpus": RK3588, "files": {f"{GROUP}/cpu.max": "200000 100000"}, "allowed": [6, 7]},
        {"cpus": RK3588, "files": {f"{CPU7}/scaling_governor": "powersave"}, "choice": "4-6"},
        {"cpus": PI5, "files": {f"{ZONE}/temp": 100000, f"{ZONE}/type": "PMIC-Die"}},
    ],
)
def test_a_sound_box_gets_no_advice(tmp_path, setup):
    assert examine(tmp_path, **setup)[1] == {}


def test_a_slower_instruction_set_gets_advice():
    plan = plan_cores("auto")
    box = dataclasses.replace(read_box(plan), isa="portable", supported_isas=["neon", "portable"])
    assert "runs neon" in advise(box, plan)["isa"]


def test_a_board_is_described_without_its_serial_number(tmp_path):
    cpuinfo = (
        "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd0b\n\n"
        "Serial\t\t: 5ec2e7\nModel\t\t: Raspberry Pi 5"
    )
    box, _ = examine(tmp_path, PI5, {"proc/cpuinfo": cpuinfo})
    assert (box.model, box.cpus[0].design, box.celsius) == ("Raspberry Pi 5", "0x41:0xd0b", 55)
    assert "5ec2e7" not in repr(box)


def doctor(*words):
    return CliRunner(catch_exceptions=False).invoke(main, ["doctor", *words])


def test_doctor_tests_every_operator_on_every_instruction_set():
    before, cpu = isa.current(), plan_cores("all").cores[0].cpu
    result = doctor("--json", "--cores", str(cpu))
    report = json.loads(result.stdout)
    assert (result.exit_code, report["self_test"]["failures"]) == (0, [])
    assert report["self_test"]["operators"] == list(OPERATORS)
    assert all(operator.signature.example for operator in OPERATORS.values())
    assert sorted(report["self_test"]["isas"]) == sorted(isa.supported())
    assert (report["plan"]["cpus"], isa.current()) == ([cpu], before)
    assert "Self-test passed" in doctor().stdout
    assert "must be auto" in doctor("--cores", "fast").stderr


def spoil(monkeypatch, name, when):
    """Adds 1 to the last value of the first buffer that `name`'s kernel fills."""
    run_here = Plan.run_here

    def spoilt(plan):
        results = run_here(plan)
        if plan.work == name and when(out := next(iter(results.values())).data):
            out.flat[-1] += 1
        return results

    monkeypatch.setattr(Plan, "run_here", spoilt)
    # A cached plan would otherwise run without run_here.
    monkeypatch.setattr(
        "lodserve_kernels.template.Template.run", lambda self, arrays: self.bind(arrays).run_here()
    )


def test_a_wrong_tail_fails_even_if_every_instruction_set_agrees(monkeypatch):
    spoil(monkeypatch, "softmax", lambda out: out.size > 100)
    result = doctor()
    assert result.exit_code == 1
    assert "softmax on portable, known answer: Out[2, 1030] = 1.0" in result.stdout
    assert json.loads(doctor("--json").stdout)["self_test"]["passed"] is False


@pytest.mark.skipif(len(isa.supported()) == 1, reason="needs a vector instruction set")
def test_an_example_that_differs_from_the_portable_kernel_fails(monkeypatch):
    best = isa.supported()[0]
    spoil(monkeypatch, "crop", lambda out: out.size < 100 and isa.current() == best)
    assert f"crop on {best}, example: Out[1, 1] = 7, not 6" in self_test().failures


def test_a_kernel_that_raises_fails(monkeypatch):
    spoil(monkeypatch, "crop", lambda out: 1 / 0)
    assert "crop on portable, example: division by zero" in self_test().failures


def test_difference_sees_all_but_rounding():
    values = np.float32([1, np.nan, np.inf])
    right = {"Out": Tensor(values, [[0, 3]])}
    assert difference({"Out": Tensor(values * np.float32(1.00001), [[0, 3]])}, right) is None
    for data, lod in [(values, [[0, 1, 3]]), (values[::-1], [[0, 3]]), (values[:, None], [[0, 3]])]:
        assert difference({"Out": Tensor(data, lod)}, right)
    assert difference({}, right) == "Out is missing"
