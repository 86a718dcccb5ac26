"""The embed pipeline's calls a second for many short requests, with and without batching."""

import asyncio
import math
import re
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import data, pipelines
from bench.row import Disagreement
from bench.tables import figure, print_table, ratio
from lodserve import AsyncClient
from support.server import Server

NAME = "embed, 16 in flight"
SIDES = ["batched", "alone"]
TURN_SECONDS = 1.0
# Search queries of 2 to 9 words, one for each caller.
QUERY = "how do I replace the battery of a wireless doorbell camera when it stops charging"
TEXTS = [" ".join(QUERY.split()[caller // 3 :][: 2 + caller % 8]) for caller in range(16)]


def measure(wanted, rounds):
    if not wanted(NAME):
        return None
    data.need("onnxruntime", "tokenizers")
    with tempfile.TemporaryDirectory() as root:
        pipelines.downloaded(folder := Path(root, "embed"))
        file = shutil.copytree(folder, Path(root, "alone")) / "pipeline.toml"
        folder.rename(Path(root, "batched"))
        alone, removed = re.subn(r"\[batching\]\n(.+\n)*", "", file.read_text())
        assert removed, "the pipeline has no [batching] table"
        file.write_text(alone)
        with Server("--pipelines", root) as server:
            rates = asyncio.run(_measure(server.address, math.ceil(rounds / 3)))
    return {"calls_per_second": rates}


def show(result):
    batched, alone = (result["calls_per_second"][side] for side in SIDES)
    print("Short texts: best calls a second.")
    print_table(
        ["work", "without batching", "with batching", "speed-up"],
        [[NAME, figure(alone), figure(batched), ratio(batched / alone)]],
    )


async def _measure(address, rounds):
    async with AsyncClient(address) as client:
        answers = {text: await _embed(client, "alone", text) for text in TEXTS}
        rates = {side: [] for side in SIDES}
        for _ in range(rounds):
            for side in SIDES:
                rates[side].append(await _load(client, side, answers))
    return {side: max(turns) for side, turns in rates.items()}


async def _load(client, side, answers):
    start = time.perf_counter()

    async def caller(text):
        calls = 0
        while time.perf_counter() < start + TURN_SECONDS:
            if not np.abs(await _embed(client, side, text) - answers[text]).max() <= 1e-4:
                raise Disagreement(f"{side} gives another vector for {text!r}")
            calls += 1
        return calls

    return sum(await asyncio.gather(*map(caller, TEXTS))) / (time.perf_counter() - start)


async def _embed(client, side, text):
    return (await client.run(side, {"Texts": [text]}, timeout=60))["Out"].data
