import math
from dataclasses import replace
from functools import partial

import numpy as np

from lodserve_kernels import compiled
from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._cutting import first_rows
from lodserve_kernels.ops._transforms import CLIP, TRANSFORM
from lodserve_kernels.origins import Copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor

# How far across and down its box each anchor lies.
_ANCHORS = {
    "center": (0.5, 0.5),
    "bottom_center": (0.5, 1.0),
    "top_center": (0.5, 0.0),
    "center_left": (0.0, 0.5),
    "center_right": (1.0, 0.5),
}
_INT32_MAX = 2**31 - 1
_FAR = 10**9  # Products of a zone's coordinates stay finite.
_STEPS_PER_ROW = 64  # A search among the classes, and a share of the sort.
_SCRATCH_PER_ROW = 16


@operator(
    inputs=[
        Slot(
            "X",
            "`[K, 6]` detections, or `[N, M, 6]` with M for each image. Rows may be longer.",
            rank=(2, 3),
        ),
        Slot(
            "Index",
            "`[K, 1]`: a number for each row of `X`, such as NMS's `Index`.",
            ("int32",),
            rank=(1, 2),
            optional=True,
            steers=False,
        ),
        replace(TRANSFORM, optional=True),
    ],
    outputs=[
        Slot("Out", "`[K, 6]`: (class, score, x1, y1, x2, y2).", rank=(2, 2), lod_levels=(1, 8)),
        Slot(
            "Index",
            "`[K, 1]`: the kept rows of the input `Index`, or else their row numbers in `X`.",
            ("int32",),
            rank=(2, 2),
            lod_levels=(1, 8),
        ),
    ],
    attrs=[
        Attr(
            "classes",
            int,
            "The classes to keep; empty for all.",
            [],
            is_list=True,
            minimum=0,
            maximum=1 << 24,
        ),
        Attr("min_score", float, "A row must score above this.", optional=True),
        Attr("min_size", float, "The least `[height, width]` of a box.", [], is_list=True),
        Attr("max_size", float, "The greatest `[height, width]` of a box.", [], is_list=True),
        Attr(
            "zone",
            float,
            "A polygon, `[x1, y1, x2, y2, x3, y3, ...]`, that a box's anchor must lie in or on; "
            "empty for anywhere.",
            [],
            is_list=True,
            minimum=-_FAR,
            maximum=_FAR,
        ),
        Attr(
            "anchor", str, "The point of a box that `zone` tests.", "center", choices=(*_ANCHORS,)
        ),
        Attr("keep_top_k", int, "The most detections for each image; -1 for no limit.", -1),
        Attr(
            "columns",
            int,
            "Where a row of `X` has its class, score, x1, y1, x2 and y2. "
            "An end-to-end YOLO export needs `[5, 4, 0, 1, 2, 3]`.",
            [0, 1, 2, 3, 4, 5],
            is_list=True,
            minimum=0,
        ),
        CLIP,
    ],
    lod="The last level of a `[K, 6]` input has a sequence per image; one image needs none. "
    "The outputs keep the levels above it, and get a sequence for each image.",
    example=Example(
        {"X": [[0.0, 0.6, 0.0, 0.0, 4.0, 4.0], [2.0, 0.9, 6.0, 6.0, 9.0, 9.0]]},
        {"classes": [0, 2], "zone": [0.0, 0.0, 8.0, 0.0, 0.0, 8.0]},
    ),
    origins=lambda call: {"Out": Copied("X", call["columns"][0])},
)
def filter_detections(
    *,
    X: Tensor,
    Index: Tensor | None,
    Transform: Tensor | None,
    classes: list[int],
    min_score: float | None,
    min_size: list[float],
    max_size: list[float],
    zone: list[float],
    anchor: str,
    keep_top_k: int,
    columns: list[int],
    clip: bool,
) -> Plan:
    """Keeps the detections that pass every given test, best first.

    Equal scores keep their order. NaN fails any test that reads it, and a row whose score is NaN
    is always dropped. A zone may be concave; where it crosses itself, the even-odd rule decides.

    With `Transform`, the boxes are first mapped and clipped as by `map_boxes`, so the sizes, the
    zone and `Out` are in source pixels. Otherwise they are in the units of `X`.
    """
    x = X.data
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    if len(columns) != 6:
        raise InvalidArgumentError(f"columns has {len(columns)} entries, but must have 6")
    if max(columns) >= width:
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but its rows need at least {max(columns) + 1} values"
        )
    if rows > _INT32_MAX:
        raise TooLargeError(f"X has {rows} rows, but Index can count at most {_INT32_MAX}")
    index = None if Index is None else Index.data
    if index is not None and index.shape not in ((rows,), (rows, 1)):
        raise InvalidArgumentError(
            f"Index has shape {list(index.shape)}, but must be [{rows}, 1]: one for each row of X"
        )
    lod = X.lod if x.ndim == 2 else ()
    images = len(lod[-1]) - 1 if lod else 1 if x.ndim == 2 else len(x)
    transform = None if Transform is None else Transform.data
    if transform is not None and transform.shape != (images, 6):
        raise InvalidArgumentError(
            f"Transform has shape {list(transform.shape)}, but must be [{images}, 6]: "
            "a row for each image of X"
        )
    per_image = rows if keep_top_k < 0 else min(keep_top_k, rows)
    most = min(rows, images * per_image)
    edges = _edges(zone)
    return Plan(
        {
            "Out": Output((most, 6)),
            "Index": Output((most, 1), "int32"),
            "LoD": Output((images + 1,), "int64"),
        },
        "filter_detections",
        (
            *(x, index, lod[-1] if lod else None, images, x.shape[-2], width, columns, per_image),
            *(transform, clip),
            *(np.array(sorted(classes), np.float32) if classes else None, len(classes)),
            *(math.nan if min_score is None else min_score, bool(min_size or max_size)),
            *_size("min_size", min_size, -math.inf),
            *_size("max_size", max_size, math.inf),
            *(edges, len(zone) // 2, *_ANCHORS[anchor]),
        ),
        partial(_cut, lod[:-1]),
        steps=rows * (_STEPS_PER_ROW + len(zone)),
        scratch=_SCRATCH_PER_ROW * rows,
        finish_is_reusable=True,
    )


def _size(name: str, size: list[float], otherwise: float) -> list[float]:
    if len(size) not in (0, 2):
        raise InvalidArgumentError(f"{name} has {len(size)} entries, but must be [height, width]")
    return size or [otherwise, otherwise]


def _edges(zone: list[float]) -> Array | None:
    """Each point's x and then each point's y. Both lists end with their first point again."""
    if not zone:
        return None
    if len(zone) < 6 or len(zone) % 2:
        raise InvalidArgumentError(
            f"zone has {len(zone)} numbers, but must have an x and a y for each of 3 or more points"
        )
    return np.array([*zone[::2], zone[0], *zone[1::2], zone[1]], np.float32)


def _cut(above: Lod, rows: Array, indices: Array, offsets: Array) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    kept, lod = offsets.item(-1), (*above, offsets)
    return {
        "Out": compiled.tensor_of(first_rows(rows, kept), lod),
        "Index": compiled.tensor_of(first_rows(indices, kept), lod),
    }
