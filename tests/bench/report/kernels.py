"""The kernel results, sorted into the tables of docs/performance.md."""

import re

from bench.row import OURS
from bench.tables import figure, markdown, ratio

HEADLINE = re.compile(r"(softmax|sequence_softmax|matrix_nms),")
OTHER_NMS = re.compile(r"matrix_nms, (\w+), \w+ 1, (.+)")
CAMERA = re.compile(
    r"post-processing|NV12|^(class_map|crop_boxes|crop_corners|decode_landmark_boxes|decode_masks"
    r"|decode_queries|filter_detections|gather_rows|map_points|text_boxes|yolo_nms),"
)
HEADINGS = ["work", "data", "fastest peer", "its time", OURS, "speed-up"]


def tables(report, on_avx2=()):
    """The rows that a peer wins have the last table to themselves."""
    groups = {"headline": [], "other": [], "camera": [], "lost": []}
    for row in sorted(report["kernels"], key=lambda row: row["name"].partition(",")[0]):
        if row["speedup"] and row["speedup"] < 1:
            groups["lost"].append(row)
        elif CAMERA.search(row["name"]):
            groups["camera"].append(row)
        elif not OTHER_NMS.match(row["name"]):
            groups["headline" if HEADLINE.match(row["name"]) else "other"].append(row)
    avx2 = {row["name"]: row["speedup"] for row in on_avx2}
    narrower = {"with AVX2": lambda row: avx2.get(row["name"])} if avx2 else {}
    copy = {"multiple of a copy": lambda row: row["times_copy"]}
    peers = ", ".join(f"{name} {version}" for name, version in report["peers"].items())
    parts = [
        f"Microseconds for the fastest call in {report['rounds']} turns, on one thread with "
        f"{report['isa']}. The peers are {peers}.\n",
        _table(
            sorted(groups["headline"], key=lambda row: row["name"].partition(",")[0], reverse=True),
            narrower,
        ),
        _nms_settings(report["kernels"]),
        "### The other operators\n",
        _table(groups["other"], {}),
        "### Camera work\n",
        _table(groups["camera"], narrower),
        "### Rows that a peer wins\n",
        _table(groups["lost"], copy | narrower),
    ]
    return "\n".join(parts)


def _table(rows, more_ratios):
    lines = [
        [
            row["name"],
            row["data"],
            row["fastest_peer"] or "",
            *(figure(row["microseconds"].get(side)) for side in (row["fastest_peer"], OURS)),
            ratio(row["speedup"]),
            *(ratio(value(row)) for value in more_ratios.values()),
        ]
        for row in rows
    ]
    return markdown([*HEADINGS, *more_ratios], lines) if rows else "None.\n"


def _nms_settings(rows):
    cells = {
        match.groups(): ratio(row["speedup"])
        for row in rows
        if (match := OTHER_NMS.match(row["name"]))
    }
    files, settings = (list(dict.fromkeys(key[at] for key in cells)) for at in (0, 1))
    lines = [[each, *(cells.get((file, each), "") for file in files)] for each in settings]
    return markdown(["matrix_nms with", *files], lines)
