"""Runs one fuzzer under libFuzzer. Start it through .ci/fuzz, which loads the sanitizers.

A fuzzer is a module with `seeds()`, `check(data, reached)`, and the `GOALS` that it must reach.
"""

import argparse
import hashlib
import importlib
import math
import os
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import atheris

PACKAGES = ["lodserve", "lodserve_kernels", "lodserve_proto", "lodserve_server"]


class Campaign:
    """Goes on after an exception, and keeps the first input for each place that raises one."""

    def __init__(self, fuzzer, prefix, runs, seconds):
        self.fuzzer, self.prefix = fuzzer, prefix
        self.most_runs, self.deadline = runs, time.monotonic() + seconds
        self.runs, self.reached, self.findings = 0, Counter(), {}

    def check(self, data):
        if self.runs >= self.most_runs or time.monotonic() > self.deadline:
            self.finish()
        self.runs += 1
        try:
            self.fuzzer.check(data, self.reached)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = (type(error), frame.filename, frame.lineno)
            if place not in self.findings:
                self.findings[place] = Path(f"{self.prefix}{hashlib.sha1(data).hexdigest()}")
                self.findings[place].write_bytes(data)
                traceback.print_exc()

    def finish(self):
        print(f"\n{self.runs} inputs. Times reached:")
        for goal in self.fuzzer.GOALS:
            print(f"{self.reached[goal]:9} {goal}")
        problems = [f"no input reached {g}" for g in self.fuzzer.GOALS if not self.reached[g]]
        problems += [f"{kind.__name__} on {path}" for (kind, *_), path in self.findings.items()]
        print("\n".join(f"FAILED: {problem}" for problem in problems) or "No finding.", flush=True)
        os._exit(bool(problems))  # libFuzzer takes any other way out for a crash.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["decoders", "operators"])
    parser.add_argument("folder", type=Path, help="for the corpus and the findings")
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--runs", type=int, default=math.inf)
    parser.add_argument("--replay", type=Path, help="run only this finding")
    options, flags = parser.parse_known_args()

    with atheris.instrument_imports(include=PACKAGES, enable_loader_override=False):
        fuzzer = importlib.import_module(f"fuzz.{options.name}")
    warnings.filterwarnings("error", append=True)
    if options.replay:
        return fuzzer.check(options.replay.read_bytes(), Counter())

    corpus, findings = options.folder / "corpus" / options.name, options.folder / "findings"
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(fuzzer.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)

    prefix = f"{findings}/{options.name}-"
    campaign = Campaign(fuzzer, prefix, options.runs, options.seconds)
    defaults = [f"-artifact_prefix={prefix}", f"-max_len={fuzzer.LONGEST}"]
    defaults += ["-len_control=0", "-timeout=60", "-print_funcs=0", "-reload=0", "-detect_leaks=0"]
    atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], campaign.check)
    atheris.Fuzz()


main()
