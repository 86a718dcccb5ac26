from functools import partial

import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._lengths import lengths_of
from lodserve_kernels.ops._moving import ANY_DTYPE, moving, row_bytes
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import Lod, Offsets, offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor

_MOST_ROWS = 2**62


@operator(
    inputs=[
        Slot("X", "`[T, ...]`: the items to repeat.", ANY_DTYPE, rank=(1, 8), usual_levels=1),
        Slot("Y", "Only its LoD is read.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8)),
    ],
    outputs=[Slot("Out", "The copies, in the dtype of `X`.", ANY_DTYPE, rank=(1, 8))],
    attrs=[Attr("ref_level", int, "The level of `Y` to read; -1 for the last.", -1, minimum=-1)],
    lod="The last level of `X` gives the sequences. Each copy is a sequence of `Out`, in the same "
    "outer group as its original. If `X` has no LoD, `Out` has none.",
    example=Example(
        {"X": Tensor([1, 2, 3], lod=[[0, 2, 3]]), "Y": Tensor([0, 0, 0], lod=[[0, 2, 3]])}
    ),
    origins=copied(),
)
def sequence_expand(X: Tensor, Y: Tensor, ref_level: int) -> Plan:
    """Repeats each sequence of `X`, or each row if it has no LoD.

    With `y` the offsets of the chosen level, item `i` appears `y[i + 1] - y[i]` times, which may
    be none. That level needs one sequence for each item.
    """
    if ref_level >= len(Y.lod):
        raise InvalidArgumentError(
            f"ref_level = {ref_level}, but must not exceed the last level of Y ({len(Y.lod) - 1})"
        )
    x, copy_offsets = X.data, Y.lod[ref_level]
    if not X.lod:
        return _repeat_rows(x, copy_offsets, ())

    lengths = lengths_of(X.lod[-1])
    _check_count(len(lengths), "sequences", copy_offsets)
    copies = lengths_of(copy_offsets)
    # In floats, which cannot wrap around.
    if (rows := (lengths.astype(np.float64) * copies).sum()) > _MOST_ROWS:
        raise TooLargeError(f"output Out would have {rows:.3g} rows, but can have {_MOST_ROWS:.3g}")
    row_offsets = offsets_of(lengths * copies)
    outputs = {
        "Out": Output((row_offsets.item(-1), *x.shape[1:]), dtype_name(x)),
        # As a buffer it counts against the output limit: an empty Y can claim any number of copies.
        "LoD": Output((copy_offsets.item(-1) + 1,), "int64"),
    }
    args = (x, X.lod[-1], row_offsets, copy_offsets, len(lengths), row_bytes(x))
    outer = X.lod[:-1]
    if outer:
        outer = (*outer[:-1], offsets_of(lengths_of(copy_offsets[outer[-1]])))
    plan = Plan(
        outputs, "repeat_sequences", args, partial(_with_lod, outer), finish_is_reusable=True
    )
    return moving(plan, repeats=True)


@operator(
    inputs=[
        Slot("X", "`[B, ...]`: a row for each sequence of `Y`.", ANY_DTYPE, rank=(1, 8)),
        Slot("Y", "Only its LoD is read.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8)),
    ],
    outputs=[
        Slot("Out", "The copies, in the dtype of `X`.", ANY_DTYPE, rank=(1, 8), lod_levels=(1, 8))
    ],
    lod="The last level of `Y` gives the sequences. `Out` gets all its levels; those of `X` are "
    "ignored.",
    example=Example({"X": [7, 8], "Y": Tensor([0, 0, 0], lod=[[0, 2, 3]])}),
    origins=copied(),
)
def sequence_expand_as(X: Tensor, Y: Tensor) -> Plan:
    """Repeats row `i` of `X` to the length of sequence `i` of `Y`."""
    return _repeat_rows(X.data, Y.lod[-1], Y.lod)


def _repeat_rows(x: Array, offsets: Offsets, lod: Lod) -> Plan:
    _check_count(len(x), "rows", offsets)
    out = Output((offsets.item(-1), *x.shape[1:]), dtype_name(x), lod)
    return moving(
        Plan({"Out": out}, "repeat_rows", (x, offsets, len(x), row_bytes(x))), repeats=True
    )


def _check_count(count: int, items: str, offsets: Offsets) -> None:
    if count != len(offsets) - 1:
        raise InvalidArgumentError(
            f"X has {count} {items}, but needs one for each sequence of Y ({len(offsets) - 1})"
        )


def _with_lod(outer: Lod, out: Array, offsets: Offsets) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    return {"Out": trusted_tensor(out, (*outer, offsets))}
