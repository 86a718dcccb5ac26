"""Drives the calls in rounds, measures the server, and checks its counters."""

import argparse
import asyncio
import gc
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median_low
from typing import NamedTuple

import uvloop

from endurance.soak.cases import MAX_MESSAGE_SIZE, install_pipelines
from endurance.soak.driver import FICKLE, STEADY, Driver
from support.server import Server

_ROUNDS = 20
_WARM, _LAST = slice(2, 7), slice(-5, None)  # The rounds that are compared.
_MOST_GROWTH = 0.05
_SETTLING_SECONDS = 20
_RESTING_SECONDS = 90


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int

    @classmethod
    def of(cls, pid):
        process = Path(f"/proc/{pid}")
        # Mapped files are left out: the system may take them back, which would hide a leak.
        own = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", (process / "status").read_text())
        resident = sum(map(int, own))
        return cls(resident / 1024, *(len([*(process / n).iterdir()]) for n in ("task", "fd")))

    @classmethod
    def typical(cls, usages):
        """Memory swings by a tenth with large messages; loaders and sockets come and go."""
        mebibytes, threads, descriptors = zip(*usages, strict=True)
        return cls(mean(mebibytes), median_low(threads), median_low(descriptors))

    def exceeds(self, other):
        return self.threads > other.threads or self.descriptors > other.descriptors

    def __str__(self):
        return f"{self.mebibytes:.1f} MiB, {self.threads} threads, {self.descriptors} descriptors"


async def drive(server, pipelines, options):
    driver, usages, started = Driver(server, pipelines, options.seed), [], time.monotonic()
    mix = {name: (STEADY | FICKLE)[name] for name in options.only or STEADY | FICKLE}
    rounds = _ROUNDS if options.flatness else 2
    try:
        for caller in driver.callers[:2]:  # However short the run, each thing is done.
            for name in mix.keys() & STEADY:
                await getattr(driver, name)(caller)
        for number in range(1, rounds + 1):
            # Nothing is given up in the first round, so that every counter is checked exactly.
            weights = STEADY if number == 1 and not options.only else mix
            calls = asyncio.create_task(driver.run(weights, options.calls * number // rounds))
            usages.append(await watch(server, calls))
            gc.collect()  # A cancelled call, caught in a cycle here, keeps its connection open.
            await reconcile(server, driver.ledger)
            print(
                f"{time.monotonic() - started:4.0f} s {driver.ledger.calls:8} calls "
                f"{driver.reloads:4} reloads: {usages[-1]}",
                flush=True,
            )
        if options.flatness:
            usages.append(await at_rest(server, Usage.typical(usages[_WARM])))
    finally:
        await driver.close()
    return usages


async def watch(server, calls):
    samples = []
    while not calls.done():
        await asyncio.wait([calls], timeout=0.1)
        samples.append(Usage.of(server.process.pid))
    calls.result()
    return Usage.typical(samples)


async def at_rest(server, warm):
    """Loaders and sockets come and go, so only what outlasts the calls counts."""
    give_up = time.monotonic() + _RESTING_SECONDS
    while (usage := Usage.of(server.process.pid)).exceeds(warm) and time.monotonic() < give_up:
        await asyncio.sleep(1)
    return usage


async def reconcile(server, ledger):
    """Calls that were given up may still be on their way."""
    give_up = time.monotonic() + _SETTLING_SECONDS
    while wrong := [*ledger.discrepancies(server.scrape())]:
        assert time.monotonic() < give_up, "\n".join(wrong)
        await asyncio.sleep(0.1)


def growths(rounds_and_rest):
    *usages, rest = rounds_and_rest
    warm, last = Usage.typical(usages[_WARM]), Usage.typical(usages[_LAST])
    growth = last.mebibytes / warm.mebibytes - 1
    print(f"after warm-up: {warm}\nat the end:    {last}\nthen at rest:  {rest}")
    print(f"memory: {growth:+.1%}")
    if growth > _MOST_GROWTH:
        yield f"memory grew by more than {_MOST_GROWTH:.0%}"
    if rest.exceeds(warm):
        yield "threads or descriptors were left behind"


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="a stream's frames count")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=[*STEADY, *FICKLE], help="to isolate a leak")
    parser.add_argument(
        "--no-flatness", dest="flatness", action="store_false", help="for a run too short to judge"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        install_pipelines(pipelines := Path(folder))
        flags = ["--pipelines", pipelines, "--reload-interval", 0.05, "--http-port", 0]
        with Server(*flags, "--max-message-size", MAX_MESSAGE_SIZE) as server:
            try:
                usages = uvloop.run(drive(server, pipelines, options))
            except Exception:
                print("The end of the server's log:", server.output()[-2000:], sep="\n")
                raise
            failures = [*growths(usages)] if options.flatness else []
            if failures:
                names = Path(f"/proc/{server.process.pid}/task").glob("*/comm")
                print("threads:", *sorted(name.read_text().strip() for name in names))
            if code := server.stop():
                failures.append(f"the server exited with status {code}")
            failures += re.findall(r"^.*(?:Traceback| ERROR ).*$", server.output(), re.M)[:5]
    print(*(f"FAILED: {failure}" for failure in failures) if failures else ["passed"], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
