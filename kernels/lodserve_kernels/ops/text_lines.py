from functools import partial

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, trusted_tensor

_BYTES_PER_LINE = 192  # For the kernel's sorting, and for the results that `_gather` makes.
_STEPS_PER_LINE = 256


@operator(
    inputs=[
        Slot(
            "Corners",
            "`[K, 4, 2]`: each line's corners, clockwise from the top left of its text.",
            rank=(3, 3),
        ),
        Slot("Text", "`[K]`: what each line says.", ("string",), rank=(1, 1)),
        Slot("Confidence", "`[K]`: how sure the recogniser is of it.", rank=(1, 1)),
    ],
    outputs=[
        Slot("Out", "`[L, 6]`: 0, the confidence, and x1, y1, x2, y2 of the hull.", rank=(2, 2)),
        Slot("Corners", "`[L, 4, 2]`.", rank=(3, 3)),
        Slot("Text", "`[L]`.", ("string",), rank=(1, 1)),
        Slot("Confidence", "`[L]`.", rank=(1, 1)),
    ],
    attrs=[Attr("min_confidence", float, "A line below this is dropped.", 0.5)],
    lod="The last level of `Corners` has a sequence for each page; one page needs none. In the "
    "outputs that level has the new lengths, and the outer levels are kept.",
    example=Example(
        {
            "Corners": [[[0.0, 5], [9, 5], [9, 8], [0, 8]], [[0.0, 0], [9, 0], [9, 3], [0, 3]]],
            "Text": ["world", "hello"],
            "Confidence": [0.75, 1.0],
        }
    ),
)
def text_lines(Corners: Tensor, Text: Tensor, Confidence: Tensor, min_confidence: float) -> Plan:
    """Drops the lines that are blank or unsure, and puts the rest in reading order.

    A page runs in the mean direction of its lines, weighted by their lengths, so it may be tilted
    or upside down. Lines go from its top to its bottom, by where they start. Those that start
    within half a line's height of the highest go from left to right. Columns are not told apart.

    Of a row and the next that are one line both ways up, as `turn_lines` gives, the surer is kept.
    A line is also dropped if its confidence is NaN or a corner is not finite.
    """
    corners, text, confidence = Corners.data, Text.data, Confidence.data
    count = len(corners)
    if corners.shape[1:] != (4, 2) or not count == len(text) == len(confidence):
        raise InvalidArgumentError(
            f"Corners has shape {list(corners.shape)}, Text {list(text.shape)} and Confidence "
            f"{list(confidence.shape)}, but they must be [K, 4, 2], [K] and [K]"
        )
    offsets = Corners.lod[-1] if Corners.lod else np.array([0, count], np.int64)
    return Plan(
        {"Rows": Output((count,), "int64"), "LoD": Output(offsets.shape, "int64")},
        _choose,
        (corners, text, confidence, offsets, min_confidence),
        partial(_gather, corners, text, confidence, Corners.lod[:-1]),
        steps=_STEPS_PER_LINE * count,
        scratch=_BYTES_PER_LINE * count,
    )


def _choose(
    rows: Array,
    kept: Array,
    corners: Array,
    text: Array,
    confidence: Array,
    offsets: Array,
    min_confidence: float,
) -> None:
    corners = corners.copy()  # Shared memory could change after the check, and break the sort.
    wanted = np.array([bool(line.strip()) for line in text], bool)
    wanted &= (confidence >= np.float64(min_confidence)) & np.isfinite(corners).all(axis=(1, 2))
    twins = wanted[:-1] & wanted[1:] & (corners[:-1] == corners[1:, (2, 3, 0, 1)]).all(axis=(1, 2))
    twins[offsets[(offsets > 0) & (offsets < len(corners))] - 1] = False  # These are on two pages.
    firsts = np.flatnonzero(twins)
    wanted[firsts + (confidence[firsts] >= confidence[firsts + 1])] = False
    isa.call_kernel("reading_order", (rows, kept, corners, wanted, offsets, len(offsets) - 1))


def _gather(
    corners: Array, text: Array, confidence: Array, outer: Lod, rows: Array, kept: Array
) -> dict[str, Tensor]:
    kept.setflags(write=False)
    rows = rows[: kept.item(-1)]
    corners, confidence = corners[rows], confidence[rows]
    out = np.column_stack([np.zeros_like(confidence), confidence, corners.min(1), corners.max(1)])
    results = {"Out": out, "Corners": corners, "Text": text[rows], "Confidence": confidence}
    return {name: trusted_tensor(data, (*outer, kept)) for name, data in results.items()}
