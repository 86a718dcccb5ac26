"""Draws the speed-ups in the results of `make bench` and `make bench-serving`."""

import json
import math
import re

import click
import matplotlib.pyplot as plt
from matplotlib.transforms import offset_copy

# Mid tones on no background, which read on a light page and on a dark one.
INK, WIN, LOSS = "#777f8a", "#2f8fdd", "#e5701a"
STYLE = {
    "font.size": 10,
    "svg.hashsalt": "lodserve",  # So that the same figures give the same file.
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color", "axes.labelcolor"), INK),
}
KERNELS = re.compile(r"(softmax|sequence_softmax|crop|matrix_nms),")
OTHER_NMS = re.compile(r"matrix_nms,.*(thresholds|Gaussian|keep_top_k)")


@click.command()
@click.argument("kernels", type=click.File())
@click.argument("serving", type=click.File())
@click.argument("picture", type=click.Path(dir_okay=False))
def main(kernels, serving, picture):
    """Draws PICTURE, an .svg or .png, from the --json files KERNELS and SERVING."""
    groups = {"Kernels, one thread, against the fastest peer": kernel_bars(json.load(kernels))}
    loads = json.load(serving)["loads"]
    for peer in ("Triton", "MLServer"):
        bars = [(load["name"], load["speedup"][peer]) for load in loads if peer in load["speedup"]]
        groups[f"Serving, against {peer}"] = bars
    with plt.rc_context(STYLE):
        draw({title: bars for title, bars in groups.items() if bars})
        plt.savefig(picture, transparent=True, bbox_inches="tight", metadata={"Date": None})


def kernel_bars(report):
    """The many other settings of Matrix NMS share one bar: that of our worst."""
    bars, others = [], []
    for row in report["kernels"]:
        if KERNELS.match(row["name"]) and row.get("speedup"):
            name, peer = re.sub(r", (image|page) 1$", "", row["name"]), row["fastest_peer"]
            if OTHER_NMS.match(name):
                others.append((row["speedup"], peer))
            else:
                bars.append((f"{name} ({peer})", row["speedup"]))
    bars.sort(key=lambda bar: -bar[1])
    if others:
        speedup, peer = min(others)
        bars.append((f"matrix_nms, worst of {len(others)} other cases ({peer})", speedup))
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
            text = f"{speedup:.{0 if speedup >= 10 else 1 if speedup >= 2 else 2}f}"
            align = {"ha": "left" if outwards > 0 else "right", "va": "center_baseline"}
            panel.text(speedup, row, text + "\N{MULTIPLICATION SIGN}", transform=beside, **align)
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
