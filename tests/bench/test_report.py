import getpass
import socket
import sys

import pytest

from bench.gaps import Gaps, Unavailable
from bench.report import kernels
from bench.report.sections import Section


def test_a_reason_names_no_host_user_or_path(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "shed.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    gaps = Gaps()
    with gaps.measuring("one"):
        raise OSError("ada@shed cannot open '/srv/models/a.onnx'\nor https://key@index/simple")
    with gaps.measuring("two"):
        raise Unavailable("it needs ~/bin/h2load, for calls/s")
    assert gaps.failed == {"one": "OSError: NAME@NAME cannot open 'PATH' or PATH"}
    assert gaps.skipped == {"two": "it needs PATH for calls/s"}


def test_a_section_that_crashes_is_a_failure():
    with pytest.raises(RuntimeError, match="status 3"):
        Section("", [sys.executable, "-c", "raise SystemExit(3)"], {}).run()


def test_a_row_that_a_peer_wins_is_listed_apart():
    rows = [
        {"name": name, "data": "seeded", "fastest_peer": "NumPy", "times_copy": None}
        | {"microseconds": {"lodserve": 10, "NumPy": 10 * speedup}, "speedup": speedup}
        for name, speedup in [("softmax, won", 2), ("softmax, lost", 0.99), ("crop, won", 1)]
    ]
    text = kernels.tables({"kernels": rows, "peers": {}, "rounds": 1, "isa": "neon"})
    won, lost = text.split("Rows that a peer wins")
    assert (won.count(", won"), won.count(", lost")) == (2, 0)
    assert (lost.count(", won"), lost.count(", lost")) == (0, 1)
