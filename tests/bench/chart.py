"""Draws the speed-ups in the results of `make report`, `make bench` and `make bench-serving`."""

import json
import math
import re

import click
import matplotlib.pyplot as plt
from matplotlib.transforms import offset_copy

from bench.report.kernels import OTHER_NMS
from bench.tables import ratio

# Mid tones on no background, which read on a light page and on a dark one.
INK, WIN, LOSS = "#777f8a", "#2f8fdd", "#e5701a"
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "lodserve",  # So that the same figures give the same file.
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color", "axes.labelcolor"), INK),
}
KERNELS = re.compile(r"(softmax|sequence_softmax|crop|matrix_nms),")


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.File())
@click.argument("picture", type=click.Path(dir_okay=False))
def main(files, picture):
    """Draws PICTURE, an .svg or .png, from a report.json or from the FILES of --json."""
    results = {}
    for report in map(json.load, files):
        for section in report.get("sections", {"": report}).values():
            results |= section

    def rows(*keys):
        return [row for key in keys for row in results.get(key, ())]

    def against(peer, *keys):
        return [
            (row["name"].removeprefix("Python client, "), row["speedup"][peer])
            for row in rows(*keys)
            if peer in row["speedup"]
        ]

    groups = {
        "Kernels, one thread, against the fastest peer": kernel_bars(rows("kernels")),
        "Python clients, against tritonclient with Triton": against("Triton", "clients"),
        "Serving, against Triton": against("Triton", "loads"),
        "Serving, against MLServer": against("MLServer", "loads"),
        "detect on a frame": [
            (f"{row['name']} ({row['against']})", row["speedup"]) for row in rows("frames")
        ],
        "Two cores against one": [(row["name"], row["speedup"]) for row in rows("cores")],
    }
    if groups := {title: bars for title, bars in groups.items() if bars}:
        with plt.rc_context(STYLE):
            draw(groups)
            plt.savefig(picture, transparent=True, bbox_inches="tight", metadata={"Date": None})
    else:
        print("The results have no row to draw")


def kernel_bars(rows):
    """The other settings of Matrix NMS share the bar of our worst, as do the other operators."""
    bars, settings, operators = [], [], []
    for row in filter(lambda row: row["speedup"], rows):
        if OTHER_NMS.match(row["name"]):
            settings.append(row)
        elif KERNELS.match(row["name"]):
            name = re.sub(r", (image|page) 1$", "", row["name"])
            bars.append((f"{name} ({row['fastest_peer']})", row["speedup"]))
        else:
            operators.append(row)
    bars.sort(key=lambda bar: -bar[1])
    for kind, group in [("matrix_nms settings", settings), ("operators' rows", operators)]:
        if worst := min(group, key=lambda row: row["speedup"], default=None):
            name = f"worst of {len(group)} other {kind} ({worst['fastest_peer']})"
            bars.append((name, worst["speedup"]))
    return bars


def draw(groups):
    counts = [len(bars) for bars in groups.values()]
    size = 5.5, 0.25 * sum(counts) + 0.6 * len(counts)
    layout = {"height_ratios": counts, "hspace": 1.8 * len(counts) / sum(counts)}
    figure, panels = plt.subplots(
        len(counts), figsize=size, sharex=True, squeeze=False, gridspec_kw=layout
    )
    for panel, (title, bars) in zip(panels.flat, groups.items(), strict=True):
        panel.set_title(title, loc="left", fontsize=11, fontweight="bold")
        for row, (_, speedup) in enumerate(bars):
            colour, outwards = (WIN, 1) if speedup >= 1 else (LOSS, -1)
            panel.barh(row, speedup - 1, left=1, height=0.7, color=colour)
            beside = offset_copy(panel.transData, figure, x=4 * outwards, units="points")
            text = ratio(speedup)
            align = {"ha": "left" if outwards > 0 else "right", "va": "center_baseline"}
            panel.text(speedup, row, text, transform=beside, **align)
        panel.set_yticks(range(len(bars)), [name for name, _ in bars])
        panel.set(xscale="log", ylim=(len(bars) - 0.5, -0.5), axisbelow=True)
        panel.axvline(1, color=INK, linewidth=1.2)
        panel.grid(axis="x", color=INK, alpha=0.25)
        panel.spines[:].set_visible(False)
        panel.tick_params(which="both", length=0)
    speedups = [1, *(speedup for bars in groups.values() for _, speedup in bars)]
    ticks = [10**power for power in range(int(math.log10(max(speedups))) + 1)]
    panel.set_xticks(ticks, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in ticks])
    panel.set_xticks([], minor=True)
    panel.set_xlim(min(speedups) / 3.5, max(speedups) * 2.5)
    panel.set_xlabel("lodserve's speed-up, on a log scale. Left of the line, the peer wins.")


main(prog_name="make bench-chart ARGS=")
