"""Cuts a trace into the loops that it ran, and has llvm-mca estimate their cycles."""

import re
import subprocess
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

CPUS = ("cortex-a53", "cortex-a55", "neoverse-n1")
# Laps are modelled, heaviest first, up to this share of a call or this much code. The others are
# taken to need as many cycles for each instruction.
MODELLED_SHARE, MODELLED_INSTRUCTIONS = 0.99, 30_000

WHOLE_VECTOR = re.compile(r"\bv\d+\.\d+[bhsd]\b|\bq\d+\b")
# It cannot tell a spill from an array on the stack at a fixed place.
STACK_ACCESS = re.compile(r"\[(sp|x29)\b")
VECTOR_MOVE = re.compile(r"mov\s+v\d+\.16b, v")


@dataclass
class Lap:
    """One way round a loop, with the branches that it took. An inner loop is in it at most once."""

    blocks: tuple[int, ...]
    count: int
    text: list[str] = field(default_factory=list)
    cycles: dict[str, float] = field(default_factory=dict)

    @property
    def instructions(self):
        return self.count * sum(map(length, self.blocks))


def address(block):
    return block >> 16


def length(block):
    return block & 0xFFFF


class Memory:
    """The traced process's code, from its /proc/self/maps."""

    def __init__(self, maps):
        self.ranges = [
            (int(start, 16), int(end, 16), int(offset, 16), Path(path))
            for start, end, offset, path in re.findall(
                r"(?m)^(\w+)-(\w+) \S+ (\w+) .*? (/.*)", maps
            )
        ]

    def locate(self, block):
        for start, end, offset, path in self.ranges:
            if start <= address(block) < end:
                return path, address(block) - start + offset
        raise LookupError(f"no file is mapped at {address(block):#x}")

    def is_interpreter(self, block):
        return self.locate(block)[0].name.startswith(("python", "libpython"))

    def code(self, block):
        path, offset = self.locate(block)
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(4 * length(block))

    def name(self, block):
        path, offset = self.locate(block)
        symbol = llvm("symbolizer", f"--obj={path}", hex(offset)).splitlines()[0]
        while (bare := re.sub(r"<[^<>]*>|\([^()]*\)", "", symbol)) != symbol:
            symbol = bare
        names = re.findall(r"(\w+)(?:::|$| const| \[)", symbol)
        names = [n for n in names if n not in ("lodserve", "operator", "const")] or [path.name]
        return f"{'::'.join(names[-2:])} at {offset:#x}"


def profile(trace, memory):
    """A call's instructions outside the Python interpreter, its cycles, and its loops."""
    blocks = array("Q", Path(trace).read_bytes())
    skipped = set(filter(memory.is_interpreter, set(blocks)))
    laps = find_laps(block for block in blocks if block not in skipped)
    total = sum(lap.instructions for lap in laps)
    laps = heaviest(laps, total)
    disassemble(laps, memory)
    for cpu in CPUS:
        model(laps, cpu)
    by_head = defaultdict(list)
    for lap in laps:
        by_head[lap.blocks[0]].append(lap)
    loops = [describe(laps, total) | {"head": head} for head, laps in by_head.items()]
    whole = describe(laps, total)
    return {
        "instructions": total,
        "modelled": whole["share"],
        "vector": whole["vector"],
        "cycles": {cpu: total * cycles_per_instruction(laps, cpu) for cpu in CPUS},
        "loops": sorted(loops, key=lambda loop: -loop["share"]),
    }


def find_laps(blocks):
    """Whenever the path meets itself, the lap is cut out. So each block run is in just one lap."""
    counts, path, places = Counter(), [], {}
    for block in blocks:
        place = places.get(block)
        if place is not None:
            lap = tuple(path[place:])
            counts[lap] += 1
            del path[place:]
            for passed in lap:
                del places[passed]
        places[block] = len(path)
        path.append(block)
    counts[tuple(path)] += 1
    return [Lap(*item) for item in counts.items()]


def heaviest(laps, total):
    chosen, covered, code = [], 0, 0
    for lap in sorted(laps, key=lambda lap: -lap.instructions):
        if covered >= MODELLED_SHARE * total or code >= MODELLED_INSTRUCTIONS:
            break
        chosen.append(lap)
        covered += lap.instructions
        code += lap.instructions // lap.count
    return chosen


def disassemble(laps, memory):
    code = cache(memory.code)
    listing = " ".join(hex(byte) for lap in laps for block in lap.blocks for byte in code(block))
    lines = llvm("mc", "--disassemble", "-triple=aarch64", text=listing).splitlines()
    lines = [" ".join(line.split("//")[0].split()) for line in lines]
    lines = [line for line in lines if line and not line.startswith(".")]
    for lap in laps:
        size = lap.instructions // lap.count
        lap.text, lines = lines[:size], lines[size:]
        if len(lap.text) != size:
            raise ValueError("llvm-mc did not decode every instruction")


def model(laps, cpu):
    """Each lap in a steady state, with every load a cache hit and every branch foreseen."""
    # Short laps need many rounds to make up for the first, and long ones take long to simulate.
    by_rounds = defaultdict(list)
    for lap in laps:
        by_rounds[100 if len(lap.text) < 50 else 20 if len(lap.text) < 400 else 4].append(lap)
    for rounds, group in by_rounds.items():
        regions = (["# LLVM-MCA-BEGIN", *lap.text, "# LLVM-MCA-END\n"] for lap in group)
        flags = f"-mcpu={cpu}", f"-iterations={rounds}", "-call-latency=1", "-all-views=false"
        text = "".join(map("\n".join, regions))
        report = llvm("mca", "-mtriple=aarch64", *flags, "-summary-view", text=text)
        for lap, cycles in zip(group, re.findall(r"Total Cycles: +(\d+)", report), strict=True):
            lap.cycles[cpu] = int(cycles) / rounds


def cycles_per_instruction(laps, cpu):
    return sum(lap.count * lap.cycles[cpu] for lap in laps) / sum(lap.instructions for lap in laps)


def describe(laps, total):
    """Means for one lap. The text is the heaviest's."""
    count, instructions = sum(lap.count for lap in laps), sum(lap.instructions for lap in laps)

    def matching(pattern):
        return sum(lap.count for lap in laps for line in lap.text if pattern.search(line))

    return {
        "share": instructions / total,
        "instructions": instructions / count,
        "vector": matching(WHOLE_VECTOR) / instructions,
        "stack_accesses": matching(STACK_ACCESS) / count,
        "vector_moves": matching(VECTOR_MOVE) / count,
        "cycles": {cpu: instructions / count * cycles_per_instruction(laps, cpu) for cpu in CPUS},
        "text": laps[0].text,
    }


def llvm(tool, *args, text=None):
    done = subprocess.run([f"llvm-{tool}-19", *args], input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llvm-{tool} failed: {done.stderr[-2000:]}")
    return done.stdout
