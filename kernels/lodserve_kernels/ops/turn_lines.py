from functools import partial

import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, trusted_tensor

_BYTES_PER_LINE = 128


@operator(
    inputs=[
        Slot("Corners", "`[K, 4, 2]`: each line's corners, clockwise.", rank=(3, 3)),
        Slot(
            "Direction",
            "`[K, 2]`: a classifier's probabilities that each is upright, and upside down.",
            rank=(2, 2),
        ),
    ],
    outputs=[Slot("Out", "`[L, 4, 2]`: one or two rows for each line.", rank=(3, 3))],
    attrs=[Attr("threshold", float, "Above this, a line may differ from its page.", 0.5)],
    lod="The last level of `Corners` has a sequence for each page; one page needs none. In `Out` "
    "that level has the new lengths, and the outer levels are kept.",
    example=Example({"Corners": [[[0.0, 0], [9, 0], [9, 3], [0, 3]]], "Direction": [[0.25, 0.75]]}),
)
def turn_lines(Corners: Tensor, Direction: Tensor, threshold: float) -> Plan:
    """Chooses which way up to read lines of text. A turned line starts at its opposite corner.

    A classifier often errs on one line, but seldom on a page. So all lines of a page are turned if
    the sum of their log-odds says upside down. A line whose probability of lying the other way is
    above `threshold` is then repeated that way, and `text_lines` keeps the better reading. A NaN
    has no say.
    """
    corners, direction, count = Corners.data, Direction.data, len(Corners.data)
    if corners.shape[1:] != (4, 2) or direction.shape != (count, 2):
        raise InvalidArgumentError(
            f"Corners has shape {list(corners.shape)} and Direction {list(direction.shape)}, "
            "but they must be [K, 4, 2] and [K, 2]"
        )
    offsets = Corners.lod[-1] if Corners.lod else np.array([0, count], np.int64)
    return Plan(
        {"Out": Output((2 * count, 4, 2)), "LoD": Output(offsets.shape, "int64")},
        _turn,
        (corners, direction, offsets, threshold),
        partial(_cut, Corners.lod[:-1]),
        scratch=_BYTES_PER_LINE * count,
    )


def _turn(
    out: Array, kept: Array, corners: Array, direction: Array, offsets: Array, threshold: float
) -> None:
    lines, pages = np.arange(len(corners)), np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    # The bound keeps one sure line from outvoting a page.
    logs = np.log(direction.clip(1e-4, 1))
    votes = np.bincount(pages, np.nan_to_num(logs[:, 1] - logs[:, 0]))
    turns = (votes > 0).astype(np.int64)[pages]
    copies = 1 + (direction[lines, 1 - turns] > np.float64(threshold))
    starts = np.concatenate([[0], copies.cumsum()])
    rows = lines.repeat(copies)
    halves = turns[rows] + np.arange(len(rows)) - starts[rows]
    out[: len(rows)] = corners[rows[:, None], (2 * halves[:, None] + np.arange(4)) % 4]
    kept[:] = starts[offsets]


def _cut(outer: Lod, corners: Array, offsets: Array) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    return {"Out": trusted_tensor(corners[: offsets.item(-1)].copy(), (*outer, offsets))}
