"""Runs under qemu: checks each row's answers, then has the plugin trace one call of each side.

Prints a line of JSON for each row. Arguments: a folder for the traces, then the patterns.
"""

import gc
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import ncnn
import numpy as np

from bench import peers
from bench.families import boxes, heads, masks, matrix_nms, pixels, pose, scores, softmax, text
from bench.row import Disagreement
from lodserve_kernels import isa

OPERATORS = {
    softmax: {"softmax", "sequence_softmax"},
    scores: {"log_softmax", "arg_max", "top_k_v2"},
    matrix_nms: {"matrix_nms"},
    pixels: {"prepare_image", "crop_boxes"},
    pose: {"pose post-processing", "yolo_nms"},
    heads: {"rotated post-processing"},
    boxes: {"decode_grid_boxes"},
    masks: {"decode_masks", "class_map"},
    text: {"crop_corners", "text_boxes"},
}
RUNTIME = "ONNX Runtime"


class Reference(peers.Peer):
    """A peer that is never left out: if it is missing, the run fails."""

    installed = True


def on_portable_kernels(row):
    def prepare(_):
        isa.select("portable")
        call = row.ours()
        outputs = [tensor.data for tensor in call().values()]
        isa.select("neon")
        return lambda: outputs, list

    return Reference("portable", prepare, row.tidy)


def on_ncnn(x, axis, packing):
    """The bare layer, in place: an extractor would add copies, and the packing of the input."""

    def prepare(_):
        axes = np.prod(x.shape[:axis], dtype=int), x.shape[axis], -1
        folded = x.reshape(axes).squeeze()
        net = ncnn.Net()
        net.opt.num_threads = 1
        net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = net.opt.use_bf16_storage = False
        layers = f"Input in 0 1 x\nSoftmax softmax 1 1 x y 0={int(axes[0] > 1)} 1=1\n"
        net.load_param_mem(f"7767517\n2 2\n{layers}")
        net.load_model(ncnn.DataReaderFromEmpty())
        mat = ncnn.convert_packing(ncnn.Mat(folded).clone(), packing, net.opt)

        def read(_):
            return np.array(ncnn.convert_packing(mat, 1, net.opt)).reshape(x.shape)

        return partial(net.layers()[1].forward_inplace, mat, net.opt), read

    return Reference("ncnn", prepare)


def trace(call, path):
    """The check of the answers has warmed the call up."""
    gc.disable()
    os.getppid()
    call()
    os.getppid()
    gc.enable()
    return str(Path(os.environ["LODSERVE_TRACE"]).rename(path))


def measure(row, folder):
    row.copy = False
    if row.op == "softmax":
        row.peers = [Reference(p.column, p.prepare) for p in row.peers if p.column == RUNTIME]
        row.peers += [on_ncnn(row.inputs["X"], row.attrs["axis"], packing) for packing in (1, 4)]
        sides = row.checked_sides()
    else:
        row.peers = [p for p in row.peers if p.column == "NumPy"] or [on_portable_kernels(row)]
        sides = row.checked_sides()[:1]
    return {
        "traces": [
            (column, trace(call, folder / str(i))) for i, (column, call) in enumerate(sides)
        ],
        "elements": max(np.asarray(tensor).size for tensor in row.inputs.values()),
        "maps": Path("/proc/self/maps").read_text(),
        "versions": peers.versions([RUNTIME]) | {"ncnn": ncnn.__version__},
    }


def main(folder, *patterns):
    isa.select("neon")
    for family, operators in OPERATORS.items():
        for index, row in enumerate(family.rows()):
            if row.op in operators and any(re.search(p, row.name) for p in patterns or [""]):
                traces = Path(folder, f"{row.op}-{index}")
                traces.mkdir()
                try:
                    result = measure(row, traces)
                except Disagreement as error:
                    result = {"error": str(error)}
                print(json.dumps({"name": row.name, "data": row.data} | result), flush=True)


main(*sys.argv[1:])
