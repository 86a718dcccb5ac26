"""One large call to a `latency` pipeline, decoding included: a server on two cores against one."""

import io
import math
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from bench import data, pipelines
from bench.gaps import Unavailable
from bench.row import Disagreement
from bench.tables import milliseconds, print_table, ratio
from bench.turns import median_seconds, timed
from lodserve import Client, Tensor
from lodserve_server.machine.core_plan import plan_cores
from support.detect import PHOTOS
from support.server import Server

BATCH, PAGE = "latency mode, 8 photos to detect", "latency mode, a page of 12 lines to ocr"
SIDES = ("one core", "two cores")
PAGE_SIZE, LETTERS = (900, 740), 28


def measure(wanted, rounds, gaps):
    results = []
    for name, row in {BATCH: _batch, PAGE: _page}.items():
        if wanted(name):
            with gaps.measuring(name):
                results.append(row(rounds))
    return results


def _batch(rounds):
    inputs = {"Image": [data.jpeg(photo) for photo in islice(cycle(PHOTOS), 8)]}

    def check(one, two):
        if one["Out"].lod[0].tolist() != two["Out"].lod[0].tolist() or not len(one["Out"].data):
            raise Disagreement("two cores find other objects than one, or neither finds any")
        np.testing.assert_allclose(two["Out"].data, one["Out"].data, rtol=1e-4, atol=1e-3)

    with tempfile.TemporaryDirectory() as name:
        pipelines.detect(folder := Path(name, "detect"))
        return _on_one_and_two(BATCH, folder, inputs, check, rounds)


def _page(rounds):
    data.need("rapidocr", "onnxruntime", "PIL")
    from PIL import ImageFont

    from support import pages

    page, lines = pages.rendered_page(0, PAGE_SIZE, LETTERS)
    page.save(file := io.BytesIO(), "PNG")
    font = ImageFont.load_default(LETTERS)
    boxes = [
        np.add(font.getbbox(line), [LETTERS, LETTERS * (1 + 2 * row)] * 2)
        + np.array([-6, -6, 6, 6])
        for row, line in enumerate(lines)
    ]
    inputs = {"Image": file.getvalue(), "Boxes": Tensor(np.float32(boxes), [[0, len(boxes)]])}

    def check(*answers):
        for answer in answers:
            if (share := pages.share_different(answer["Text"].data, lines)) > 0.01:
                raise Disagreement(f"{share:.1%} of the characters differ from the page's")

    with tempfile.TemporaryDirectory() as name:
        model = next(pages.rapidocr_models().glob("*rec*.onnx"))
        folder = pipelines.fetch("ocr", Path(name), "--model", model)
        return _on_one_and_two(PAGE, folder, inputs, check, math.ceil(rounds / 3))


def _on_one_and_two(name, folder, inputs, check, rounds):
    cpus = [str(core.cpu) for core in plan_cores("big").cores][-2:]
    if len(cpus) < 2:
        raise Unavailable("it needs two cores of the fastest class")
    pipelines.set_threads(folder, "latency")
    with ExitStack() as stack:
        calls = {}
        for side, cores in zip(SIDES, [cpus[1], ",".join(cpus)], strict=True):
            server = stack.enter_context(Server("--pipelines", folder.parent, "--cores", cores))
            client = stack.enter_context(Client(server.address, timeout=60))
            calls[side] = partial(client.run, folder.name, inputs)
        check(*(call() for call in calls.values()))
        seconds = median_seconds({side: timed(call) for side, call in calls.items()}, rounds)
    one, two = seconds.values()
    return {"name": name, "seconds": seconds, "speedup": one / two}


def show(results):
    print("Median milliseconds a call through `Client`, decoding included.")
    print_table(
        ["work", *SIDES, "speed-up"],
        [
            [each["name"], *map(milliseconds, each["seconds"].values()), ratio(each["speedup"])]
            for each in results
        ],
    )
