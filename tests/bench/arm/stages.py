"""Reads the counts of count.cpp, and tells which stage of a call ran each instruction."""

import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

# These match the structures in count.cpp.
THREAD = np.dtype([("id", "u8"), ("instructions", "u8", 64)])
BLOCK = np.dtype([("address", "u8"), ("length", "u4"), ("owner", "u4")])
COUNTS = np.dtype(
    [
        ("thread_count", "u8"),
        ("block_count", "u8"),
        ("threads", THREAD, 256),
        ("blocks", BLOCK, 1 << 24),
    ]
)

# The pattern that matches an instruction's file names its owner. All other code, such as libc and
# the interpreter's C functions, counts for the owner that called it.
LIBRARIES = {
    "gRPC": r"/grpc/",
    "uvloop": r"/uvloop/",
    "protobuf": r"/google/_upb/",
    "NumPy": r"/numpy[^/]*/",
    "our bindings": r"/lodserve_kernels/_native",
    "our kernels": r"/lodserve_kernels/liblodserve",
    "decoder": r"/(PIL|pillow\.libs)/",
    "runtime": r"/(onnxruntime|openvino|ncnn)[^/]*/|^$",  # Generated code has no file.
}
BYTECODE = "bytecode"
OWNERS = ["other", BYTECODE, *LIBRARIES]
LOOP, WORKER = "Python on the loop", "Python on the worker"
STAGES = ["gRPC", LOOP, WORKER, "our kernels", "decoder", "runtime"]
SETTLED_SECONDS = 0.05


class Counts:
    def __init__(self, path):
        self._file = np.memmap(path, COUNTS, "w+", shape=1)
        self._named = 0

    def during(self, call, server):
        """The instructions that the server runs for `call`, by stage and owner."""
        self._name_owners(server)
        before = self._settled()
        call()
        since = self._settled() - before
        counted = Counter()
        for thread, index in np.argwhere(since):
            owner = OWNERS[index]
            python = (
                LOOP if self._file["threads"]["id"][0, thread] == server.process.pid else WORKER
            )
            counted[owner if owner in STAGES else python, owner] += int(since[thread, index])
        assert counted[LOOP, BYTECODE], "qemu has moved the server's addresses"
        return counted

    def _settled(self):
        """Waits for the server to rest, since it goes on working after it has sent a reply."""
        live = self._file["threads"]["instructions"][0]
        while True:
            seen = np.array(live)
            time.sleep(SETTLED_SECONDS)
            if (seen == live).all() and not self._is_running():
                return seen

    def _is_running(self):
        """A thread that waits for a core adds nothing to its count, but has not finished."""
        for thread in self._file["threads"]["id"][0, : self._file["thread_count"][0]]:
            with suppress(FileNotFoundError, ProcessLookupError):
                if ") R " in Path(f"/proc/{thread}/stat").read_text():
                    return True
        return False

    def _name_owners(self, server):
        """Names the owner of each block that qemu has translated since the last time."""
        blocks = self._file["blocks"][0, self._named : self._file["block_count"][0]]
        self._named += len(blocks)
        start, size = map(int, re.search(r"bytecode loop: (\d+) (\d+)", server.output()).groups())
        ranges = [(start, start + size, BYTECODE)]
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        for start, end, file in re.findall(r"(?m)^(\w+)-(\w+)(?: \S+){4} *(.*)", maps):
            owners = [owner for owner, pattern in LIBRARIES.items() if re.search(pattern, file)]
            ranges += [(int(start, 16), int(end, 16), owner) for owner in owners]
        addresses = np.array(blocks["address"])
        for start, end, owner in ranges:
            blocks["owner"][(addresses >= start) & (addresses < end)] = OWNERS.index(owner)
