import platform
import subprocess
import sys

import pytest

SENDER = """
import resource, sys, numpy as np, lodserve

frame = np.ones((1080, 1920, 3), np.uint8)
with lodserve.Client(sys.argv[1]) as client:
    faults = []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        client.run("crop", {"X": frame}, {"offsets": [0, 0, 0], "shape": [1, 1, 3]})
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(sorted(faults)[len(faults) // 2])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_sending_frames_reuses_memory(server):
    """One copy of a frame in fresh memory takes 1519 pages of 4 KiB."""
    assert int(subprocess.check_output([sys.executable, "-c", SENDER, server.address])) < 300
