"""The embed pipeline's calls a second for many short requests, with and without batching."""

import asyncio
import re
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.row import Disagreement
from lodserve import AsyncClient
from support.server import Server

NAME = "embed, 16 in flight"
FOLDER = Path(__file__).parents[2] / "deploy/pipelines/embed"
FILES = ["model.onnx", "tokenizer.json"]
SIDES = ["batched", "alone"]
TURN_SECONDS = 1.0
# Search queries of 2 to 9 words, one for each caller.
QUERY = "how do I replace the battery of a wireless doorbell camera when it stops charging"
TEXTS = [" ".join(QUERY.split()[caller // 3 :][: 2 + caller % 8]) for caller in range(16)]


def measure(rounds):
    if not all((FOLDER / name).is_file() for name in FILES):
        return {"skipped": "its model is missing; run deploy/pipelines/fetch.py embed"}
    batched = (FOLDER / "pipeline.toml").read_text()
    alone, removed = re.subn(r"\[batching\]\n(.+\n)*", "", batched)
    assert removed, "the pipeline has no [batching] table"
    with tempfile.TemporaryDirectory() as root:
        for side, text in zip(SIDES, [batched, alone], strict=True):
            (folder := Path(root, side)).mkdir()
            (folder / "pipeline.toml").write_text(text)
            for name in FILES:
                (folder / name).symlink_to(FOLDER / name)
        with Server("--pipelines", root) as server:
            return {"calls_per_second": asyncio.run(_measure(server.address, rounds))}


def summary(result):
    if "skipped" in result:
        return f"{NAME}: skipped, since {result['skipped']}"
    batched, alone = (result["calls_per_second"][side] for side in SIDES)
    rates = f"{batched:.0f} with batching, {alone:.0f} without"
    return f"{NAME}: best calls a second: {rates}, {batched / alone:.2f}x"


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
