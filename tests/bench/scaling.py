"""CPU time and peak memory: at ten times the usual size, and at and past the default limits."""

import asyncio
import ctypes
import gc
import math
import os
import re
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np

from bench import data
from lodserve import Tensor
from lodserve_kernels import run
from lodserve_kernels.pool import Pool
from lodserve_kernels.registry import find_operator
from lodserve_proto.errors import DeadlineExceededError, LodserveError, TooLargeError
from lodserve_proto.tensor import as_tensors
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.regions import RegionAccess, Regions
from lodserve_server.settings import MIB, Settings
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
from support import crowded
from support.crowded import field, infer_tensor, run_request, run_tensor

SETTINGS = Settings()
FULL = SETTINGS.max_message_size - 1024
CATALOG = Catalog()
SHARED = RegionAccess(Regions(SETTINGS), "")
NMS = {"score_threshold": 0.01, "nms_top_k": 1000, "keep_top_k": 100, "background_label": -1}
NO_TOP_K = NMS | {"nms_top_k": -1, "keep_top_k": -1}


def boxes(count, side=1.0):
    corners = data.rng().random((count, 2), np.float32) * 0.8
    return np.concatenate([corners, corners + 0.2], -1) * np.float32(side)


def detections(classes, count):
    scores = data.rng().random((1, classes, count), np.float32) ** 100
    return {"BBoxes": boxes(count)[None], "Scores": scores}


def ragged(count, *row):
    lengths = data.rng().integers(1, 50, count)
    return Tensor.from_lengths(data.normal(lengths.sum(), *row), lengths)


def image(height, width):
    return data.rng().integers(0, 256, (height, width, 3), np.uint8)


def regions(count, channels, side):
    rois = Tensor(boxes(count, side), [[0, count]])
    return {"X": data.normal(1, channels, side, side), "ROIs": rois}


# Each gives the inputs and attributes at `n` times the usual size.
OPERATORS = {
    "softmax, 60 rows of 18710": lambda n: ({"X": data.normal(60 * n, 18710)}, {}),
    "top_k_v2, 100 of 100,000": lambda n: ({"X": data.normal(100_000 * n)}, {"k": 100}),
    "top_k_v2, 100 of 100,000 ties": lambda n: ({"X": np.ones(100_000 * n, "f4")}, {"k": 100}),
    "ctc_greedy_decode, 60 steps": lambda n: ({"X": data.normal(1, 60 * n, 18710)}, {}),
    "sequence_softmax, 4000 sequences": lambda n: ({"X": ragged(4000 * n)}, {}),
    "sequence_pool, 100 sequences": lambda n: ({"X": ragged(100 * n, 384)}, {}),
    "sequence_pad, 100 sequences": lambda n: ({"X": ragged(100 * n, 384), "PadValue": [0.0]}, {}),
    "transpose, 8400 by 84": lambda n: ({"X": data.normal(8400 * n, 84)}, {"axis": [1, 0]}),
    "bilinear_interp_v2, 8 planes": lambda n: (
        {"X": data.normal(1, 8 * n, 128, 128)},
        {"scale": [2.0, 2.0]},
    ),
    "prepare_image, antialiased from 1080p": lambda n: (
        {"Image": image(1080 * n, 1920)},
        {"size": [640, 640], "sampling": "antialias"},
    ),
    "crop_boxes, 30 boxes": lambda n: ({"Image": image(640, 640), "Boxes": boxes(30 * n, 640)}, {}),
    "roi_align, 100 regions": lambda n: (
        regions(100 * n, 256, 50),
        {"pooled_height": 7, "pooled_width": 7},
    ),
    "matrix_nms, 8400 boxes": lambda n: (detections(80, 8400 * n), NMS),
    "multiclass_nms3, 8400 boxes": lambda n: (detections(80, 8400 * n), NMS),
    "matrix_nms, 8400 boxes, no top-k": lambda n: (detections(80, 8400 * n), NO_TOP_K),
}


def many_tensors(count):
    tensor = {"name": "X", "dtype": "DATA_TYPE_FLOAT32", "shape": [256], "raw_data": bytes(1024)}
    return run_request(
        "sequence_concat", inputs=[tensor | {"lod": [{"offsets": [0, 256]}]}] * count
    )


def many_sequences(count):
    tensor = {"name": "X", "dtype": "DATA_TYPE_FLOAT32", "shape": [count]}
    tensor |= {"raw_data": bytes(4 * count), "lod": [{"offsets": range(count + 1)}]}
    return run_request("sequence_softmax", inputs=[tensor])


def many_strings(count):
    raw = field(5, b"\5\0\0\0hello" * count)
    return run_tensor("reshape", "STRING", [count], raw, attrs=FLATTEN)


FLATTEN = {"shape": {"int_list": {"values": [-1]}}}
DECODING = {
    "decoding 100 tensors": lambda n: many_tensors(100 * n),
    "decoding 40,000 sequences": lambda n: many_sequences(40_000 * n),
    "decoding 10,000 strings": lambda n: many_strings(10_000 * n),
}

VALUES, STRINGS = SETTINGS.max_values, SETTINGS.max_strings
HEADER = SETTINGS.max_header_size - 1024
# The costliest messages that the default limits let through to be decoded.
ADMITTED = {
    "varints": (RunExchange, lambda: crowded.RUN["varints"][1](VALUES)),
    "varints, OIP": (InferExchange, lambda: crowded.INFER["varints"][1](VALUES)),
    "LoD offsets": (RunExchange, lambda: crowded.RUN["LoD offsets"][1](VALUES)),
    "LoD offsets, OIP": (InferExchange, lambda: crowded.INFER["LoD offsets"][1](VALUES)),
    "narrow lengths": (RunExchange, lambda: crowded.RUN["narrow lengths"][1](VALUES)),
    "strings": (RunExchange, lambda: many_strings(STRINGS)),
    "attributes": (RunExchange, lambda: crowded.RUN["attributes"][1](HEADER)),
    "attribute values, OIP": (InferExchange, lambda: crowded.INFER["attribute values"][1](HEADER)),
    "tensors": (RunExchange, lambda: many_tensors(SETTINGS.max_tensors)),
    "uint8 for a float32 slot, OIP": (
        InferExchange,
        lambda: infer_tensor("arg_max", "UINT8", [FULL], raw=bytes(FULL)),
    ),
}

HUGE = 16_000_000
# One row, class or region that fills a message, so that there are no parts to stop between.
UNDIVIDED = {
    "softmax, one row": lambda: ({"X": data.normal(HUGE)}, {}),
    "softmax, two columns": lambda: ({"X": data.normal(HUGE // 2, 2)}, {"axis": 0}),
    "l2_normalize, two columns": lambda: ({"X": data.normal(HUGE // 2, 2)}, {"axis": 0}),
    "arg_max, two columns": lambda: ({"X": data.normal(HUGE // 2, 2)}, {"axis": 0}),
    "top_k_v2, half of one row": lambda: ({"X": data.normal(HUGE // 4)}, {"k": HUGE // 8}),
    "top_k_v2, two columns": lambda: ({"X": data.normal(HUGE // 2, 2)}, {"k": 8, "axis": 0}),
    "sequence_pool, one sequence": lambda: (
        {"X": Tensor(data.normal(HUGE // 2, 2), [[0, HUGE // 2]])},
        {"pooltype": "MAX"},
    ),
    "matrix_nms, one class": lambda: (detections(1, HUGE // 5), NO_TOP_K),
    "multiclass_nms3, all ties": lambda: (
        {"BBoxes": boxes(HUGE // 80)[None], "Scores": np.ones((1, 76, HUGE // 80), "f4")},
        NMS | {"keep_top_k": -1},
    ),
    "roi_align, one bin": lambda: (
        {"X": data.normal(1, 1, 4000, 4000), "ROIs": [[0.0, 0, 4000, 4000]], "RoisNum": [1]},
        {},
    ),
    "bilinear_interp_v2, one row": lambda: (
        {"X": data.normal(1, 1, 2, 2)},
        {"out_h": 1, "out_w": HUGE // 2},
    ),
    "prepare_image, to one pixel": lambda: (
        {"Image": image(4000, 5000)},
        {"size": [1, 1], "sampling": "bicubic"},
    ),
}


def measure(wanted, rounds):
    """The tables whose names are wanted, each as a title, headings and rows."""
    tables = {"scaling": _growth, "limits, decoding": _decoding, "limits, cancelling": _cancelling}
    return [table(math.ceil(rounds / 5)) for name, table in tables.items() if wanted(name)]


def _growth(rounds):
    # Ten times the data falls out of the caches, which slows even a copy.
    calls = {"a plain copy of 4 MiB": lambda n: data.normal(n * MIB).copy}
    calls |= {name: partial(_operator_call, name) for name in OPERATORS}
    calls |= {name: partial(_decoding_call, name) for name in DECODING}
    rows = []
    for name, call_at in calls.items():
        (ms, mib), (ms10, mib10) = (_cost(call_at(n), 3 * rounds) for n in (1, 10))
        rows.append([name, f"{ms:.2f}", f"{ms10:.2f}", f"{ms10 / ms:.1f}x", f"{mib:.1f}"])
        rows[-1].append(f"{mib10:.1f}")
    headings = ["usual size", "ms", "ms at 10x", "growth", "MiB", "MiB at 10x"]
    return "Least CPU time, and peak memory beyond the inputs", headings, rows


def _operator_call(name, n):
    return partial(run, name.split(",")[0], *OPERATORS[name](n))


def _decoding_call(name, n):
    return partial(_prepare, RunExchange, DECODING[name](n))


def _decoding(rounds):
    def refuse(kind, message):
        with suppress(TooLargeError):
            _prepare(kind, message)
            raise AssertionError("the message was not refused")

    def decode(kind, message):
        try:
            _prepare(kind, message)
        except TooLargeError:
            raise
        except LodserveError:
            pass  # Some are found to be invalid, but only once they are decoded.

    cases = [
        (f"{name}{suffix}: refused", refuse, kind, partial(build, FULL))
        for suffix, kind, group in [
            ("", RunExchange, crowded.RUN),
            (", OIP", InferExchange, crowded.INFER),
        ]
        for name, (_, build) in group.items()
    ]
    cases += [(f"{name}: at the limit", decode, *case) for name, case in ADMITTED.items()]
    rows = []
    for name, call, kind, build in cases:
        message = build()
        ms, mib = _cost(partial(call, kind, message), rounds)
        size = len(message) / MIB
        rows.append([name, f"{size:.1f}", f"{ms:.0f}", f"{mib:.0f}", f"{mib / size:.1f}x"])
    headings = ["message", "its MiB", "ms on the loop", "peak MiB", "peak / message"]
    return "From a message to a job, or to a refusal", headings, rows


def _prepare(kind, message):
    catalog = (CATALOG,) if kind is InferExchange else ()
    exchange = kind(message, *catalog, SETTINGS.limits, SHARED)
    return Preparation(CATALOG.find(exchange.target_name()), exchange, SETTINGS.limits)


def _cancelling(rounds):
    async def overruns():
        with closing(Pool([(min(os.sched_getaffinity(0)), 0)], pin=False)) as pool:
            return [[name, f"{await _overrun(pool, name, rounds):.0f}"] for name in UNDIVIDED]

    title = "The most that a kernel ran on, after deadlines from 1 to 256 ms"
    return title, ["work", "ms"], asyncio.run(overruns())


async def _overrun(pool, name, rounds):
    inputs, attrs = UNDIVIDED[name]()
    plan = find_operator(name.split(",")[0]).plan(as_tensors(inputs), attrs)

    async def once(timeout):
        args = (*(output.allocate() for output in plan.outputs.values()), *plan.args)
        started = time.perf_counter()
        with suppress(DeadlineExceededError):
            await pool.run(plan.work, args, timeout)
        return 1000 * (time.perf_counter() - started - timeout)

    worst = 0
    for timeout in (0.001, 0.004, 0.016, 0.064, 0.256):
        worst = max(worst, min([await once(timeout) for _ in range(rounds)]))
    return worst


def _cost(call, rounds):
    """Milliseconds of CPU, and the MiB that one call adds to the resident set at its peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_mib("VmRSS")
    call()
    peak = _status_mib("VmHWM") - before
    best = math.inf
    for _ in range(rounds):
        started = time.thread_time()
        call()
        best = min(best, time.thread_time() - started)
    return 1000 * best, peak


def _status_mib(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
