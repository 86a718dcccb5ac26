import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from lodserve_kernels import isa
from lodserve_proto.errors import InvalidArgumentError


@pytest.fixture
def choose(monkeypatch):
    """Sets LODSERVE_ISA as if no kernel had run yet."""
    before = isa.current()
    monkeypatch.setattr(isa, "_current", None)
    yield lambda name: monkeypatch.setenv("LODSERVE_ISA", name)
    isa.select(before)


def test_the_supported_sets_match_the_cpu():
    if platform.machine() == "aarch64":
        expected = ["neon"]
    else:
        flags = set(Path("/proc/cpuinfo").read_text().split())
        needs = {
            "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
            "avx2": {"avx2", "fma"},
        }
        expected = [name for name in needs if needs[name] <= flags]
    assert isa.supported() == [*expected, "portable"]


def test_the_default_is_the_best(choose):
    choose("")
    assert isa.current() == isa.supported()[0]


@pytest.mark.parametrize("name", isa.supported())
def test_the_variable_chooses_in_any_case(choose, name):
    choose(name.upper())
    assert isa.current() == name


@pytest.mark.parametrize("name", sorted({"neon", "avx2", "mmx"} - set(isa.supported())))
def test_a_set_that_the_cpu_lacks_is_refused(choose, name):
    choose(name)
    with pytest.raises(InvalidArgumentError, match=f"LODSERVE_ISA is '{name}', but .* portable"):
        isa.current()


def test_a_process_loads_only_the_chosen_library():
    program = """
import re, lodserve_kernels
print(lodserve_kernels.run("crop", {"X": [5, 6]}, {"offsets": [1], "shape": [1]})["Out"].data)
print(*set(re.findall(r"liblodserve_\\w+", open("/proc/self/maps").read())))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "LODSERVE_ISA": "portable"}, text=True
    )
    assert output.split() == ["[6]", "liblodserve_portable"]
