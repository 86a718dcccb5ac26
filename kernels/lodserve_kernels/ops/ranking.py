"""The operators that pick the best scores."""

import math
from functools import partial

import numpy as np

from lodserve_kernels import isa
from lodserve_kernels.axes import split_at_axis
from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._cutting import first_rows
from lodserve_kernels.ops._rounding import (
    centered,
    check_integers,
    in_python,
    keeping_best,
    rounding,
    untied,
)
from lodserve_kernels.origins import Chosen
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Attr, Example, Slot
from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import Lod, offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor

_MOST_RANKED = 2**31 - 1
_SORTED_AT_ONCE = 1 << 14
_SOME_LOD = (1, ANY_DEPTH[1])
_AXIS_DOC = "The axis to search; a negative one counts from the end."
_LARGEST = Attr("largest", bool, "If false, the smallest values are the best.", True)


@operator(
    inputs=[Slot("X", "The scores.", rank=(1, 8), unrounded=True)],
    outputs=[Slot("Out", "The positions: the shape of `X` without `axis`.", ("int64", "int32"))],
    attrs=[
        Attr("axis", int, _AXIS_DOC),
        Attr("keepdims", bool, "Keeps what was searched as dimensions of 1.", False),
        Attr("flatten", bool, "Searches all of `X` as one row, whatever `axis` is.", False),
        Attr("dtype", int, "2 for int32; 3 or -1 for int64.", 3, choices=(-1, 2, 3)),
    ],
    lod="`Out` has no LoD.",
    example=Example({"X": [[1.0, 3.0, 2.0]]}, {"axis": -1}),
    origins=lambda call: {} if call["flatten"] else {"Out": Chosen("X", call["axis"])},
)
def arg_max(X: Tensor, axis: int, keepdims: bool, flatten: bool, dtype: int) -> Plan:
    """Finds the first position of the largest value along one axis.

    NaN never wins, and a slice that is all NaN gives 0. The axis must not be empty.
    """
    x = X.data
    outer, size, inner = (1, x.size, 1) if flatten else split_at_axis(x.shape, axis)
    if size == 0:
        where = "it" if flatten else f"axis {axis}"
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but {where} must hold a value to have a largest one"
        )
    _check_count(size)
    if flatten:
        shape = (1,) * x.ndim if keepdims else ()
    else:
        axis %= x.ndim
        shape = x.shape[:axis] + (1,) * keepdims + x.shape[axis + 1 :]
    out = Output(shape, "int32" if dtype == 2 else "int64")
    plan = Plan({"Out": out}, f"arg_max_{out.dtype}", (x, outer, size, inner))
    return keeping_best(plan, x, None if flatten else axis)


@operator(
    inputs=[Slot("X", "The scores.", rank=(1, 8), unrounded=True)],
    outputs=[
        Slot("Out", "The best values: the shape of `X`, with `axis` cut to `k`.", rank=(1, 8)),
        Slot("Indices", "Their positions along `axis`.", ("int64",), rank=(1, 8)),
    ],
    attrs=[
        Attr("k", int, "How many to keep: at most the size of the axis.", 1, minimum=1),
        Attr("axis", int, _AXIS_DOC, -1),
        _LARGEST,
        Attr("sorted", bool, "Has no effect: the result is always sorted.", True),
    ],
    lod="Both outputs keep the LoD of `X`, unless `axis` is the first.",
    example=Example({"X": [[1.0, 3.0, 2.0]]}, {"k": 2}),
    origins=lambda call: {"Indices": Chosen("X", call["axis"])},
)
def top_k_v2(X: Tensor, k: int, axis: int, largest: bool, **_: bool) -> Plan:
    """Picks the `k` best values along one axis, best first.

    Ties go to the lower position. NaN counts as larger than every number.
    """
    x = X.data
    outer, size, inner = split_at_axis(x.shape, axis)
    if k > size:
        raise InvalidArgumentError(
            f"k = {k}, but must be at most the size of axis {axis} of X ({size})"
        )
    _check_count(size)
    axis %= x.ndim
    outputs = _best((*x.shape[:axis], k, *x.shape[axis + 1 :]), X.lod if axis else ())
    check_integers("X", x)
    plan = _selecting(Plan(outputs, "top_k_v2", (x, outer, size, inner, k, largest)), size, k)
    return in_python(plan, x, _top_k_wide, size)


@operator(
    inputs=[
        Slot(
            "X",
            "One score per row: `[T]` or `[T, 1]`.",
            rank=(1, 2),
            lod_levels=_SOME_LOD,
            unrounded=True,
        )
    ],
    outputs=[
        Slot(
            "Out", "The best scores: `[K]` or `[K, 1]`, as `X`.", rank=(1, 2), lod_levels=_SOME_LOD
        ),
        Slot(
            "Indices",
            "Their positions within their sequences.",
            ("int64",),
            rank=(1, 2),
            lod_levels=_SOME_LOD,
        ),
    ],
    attrs=[Attr("k", int, "The most to keep of each sequence.", 1, minimum=1), _LARGEST],
    lod="`X` needs a LoD, whose last level gives the sequences. In both outputs that level has the "
    "new lengths, and the outer levels are kept.",
    example=Example({"X": Tensor([1.0, 3.0, 2.0, 5.0], lod=[[0, 3, 4]])}, {"k": 2}),
)
def sequence_top_k(X: Tensor, k: int, largest: bool) -> Plan:
    """Picks the `k` best scores of each sequence, best first.

    A shorter sequence gives all that it has. Ties go to the lower position. NaN counts as larger
    than every number.
    """
    x, offsets = X.data, X.lod[-1]
    if x.shape[1:] not in ((), (1,)):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but must have one score per row: [T] or [T, 1]"
        )
    _check_count(len(x))
    kept = offsets_of(np.minimum(offsets[1:] - offsets[:-1], min(k, len(x))))
    outputs = _best((kept.item(-1), *x.shape[1:]), (*X.lod[:-1], kept))
    args = (x, offsets, kept, len(offsets) - 1, largest)
    check_integers("X", x)
    plan = _selecting(Plan(outputs, "sequence_top_k", args), len(x), k)
    return in_python(plan, x, _sequence_top_k_wide, len(x))


@operator(
    inputs=[
        Slot(
            "X",
            "Each step's scores for `V` tokens: `[B, T, V]`, or `[T, V]` with a LoD.",
            rank=(2, 3),
            unrounded=True,
        ),
        Slot(
            "Length",
            "`[B]` or `[B, 1]`: how many steps of each batch item count; all by default.",
            ("int64",),
            rank=(1, 2),
            optional=True,
        ),
    ],
    outputs=[
        Slot("Out", "`[K, 1]`: the tokens.", ("int64",), rank=(2, 2), lod_levels=_SOME_LOD),
        Slot(
            "Scores",
            "`[K, 1]`: each token's probability at its first step.",
            rank=(2, 2),
            lod_levels=_SOME_LOD,
        ),
        Slot(
            "Confidence",
            "`[B]`: the mean of each sequence's `Scores`, or 0 if it has none.",
            rank=(1, 1),
        ),
    ],
    attrs=[
        Attr("blank", int, "The token that stands for nothing.", 0, minimum=0),
        Attr("from_logits", bool, "If false, `X` holds probabilities already.", True),
    ],
    lod="The last level of a `[T, V]` input gives the sequences. Its other levels, or all those of "
    "a `[B, T, V]` input, are the outer levels. `Confidence` has these. `Out` and `Scores` have "
    "one more, with the tokens of each sequence.",
    example=Example(
        {"X": [[[0.1, 0.9], [0.2, 0.8], [0.6, 0.4], [0.3, 0.7]]]}, {"from_logits": False}
    ),
    origins=lambda call: {"Out": Chosen("X", -1, blank=call["blank"])},
)
def ctc_greedy_decode(X: Tensor, Length: Tensor | None, blank: int, from_logits: bool) -> Plan:
    """Reads the tokens, and how sure they are, from the scores of a CTC model.

    Each step's token is its `arg_max`. A token is dropped if it is the blank or repeats that of the
    step before. Probabilities follow `softmax`, also for infinities and NaN. The output limit
    applies to a token for every step.
    """
    x, classes = X.data, X.data.shape[-1]
    if blank >= classes:
        raise InvalidArgumentError(
            f"blank = {blank}, but must be below the last dimension of X ({classes})"
        )
    _check_count(classes)
    offsets = lengths = None
    if x.ndim == 3:
        count, steps, outer = len(x), x.shape[1], X.lod
        if len(outer) == ANY_DEPTH[1]:
            raise InvalidArgumentError(
                f"X has {len(outer)} LoD levels, but as [B, T, V] must have fewer: Out adds one"
            )
        lengths = None if Length is None else _checked_lengths(Length.data, count, steps)
        rows = count * steps if lengths is None else int(lengths.sum())
    elif not X.lod:
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)} and no LoD, but must be [B, T, V], or [T, V] with a LoD"
        )
    elif Length is not None:
        raise InvalidArgumentError(
            f"Length is given, but must be left out: X of shape {list(x.shape)} has its LoD instead"
        )
    else:
        offsets, outer = X.lod[-1], X.lod[:-1]
        count, steps, rows = len(offsets) - 1, 0, len(x)
    outputs = {
        "Out": Output((rows, 1), "int64"),
        "Scores": Output((rows, 1)),
        "Confidence": Output((count,)),
        "LoD": Output((count + 1,), "int64"),
    }
    args = (x, offsets, lengths, count, steps, classes, blank, from_logits)
    finish = partial(_cut_to_kept, outer)
    plan = Plan(outputs, "ctc_greedy_decode", args, finish, finish_is_reusable=True)
    return rounding(plan, x, lambda: untied(centered(x, -1) if from_logits else x, -1))


def _top_k_wide(
    out: Array, indices: Array, x: Array, outer: int, size: int, inner: int, k: int, largest: bool
) -> None:
    """Runs the kernel on rounded values, and sorts again each row in which the best ones tie."""
    x = x.reshape(outer, size, inner)
    out, indices = out.reshape(outer, k, inner), indices.reshape(outer, k, inner)
    rounded = x.astype(np.float32)
    isa.call_kernel("top_k_v2", (out, indices, rounded, outer, size, inner, k, largest))
    tied = (out[:, 1:] == out[:, :-1]).any(1) | ((rounded == out[:, -1:]).sum(1) > 1)
    rows, columns = tied.nonzero()
    at_once = max(_SORTED_AT_ONCE // size, 1)
    for start in range(0, len(rows), at_once):
        some = rows[start : start + at_once], slice(None), columns[start : start + at_once]
        indices[some] = _best_first(x[some], largest)[:, :k]


def _sequence_top_k_wide(
    out: Array, indices: Array, x: Array, offsets: Array, kept: Array, count: int, largest: bool
) -> None:
    order = _best_first(x.reshape(-1), largest)
    order = order[np.arange(count).repeat(np.diff(offsets))[order].argsort(kind="stable")]
    starts = offsets[:-1].repeat(np.diff(kept))
    rows = order[starts + np.arange(out.size) - kept[:-1].repeat(np.diff(kept))]
    out.flat[:], indices.flat[:] = x.flat[rows], rows - starts


def _best_first(x: Array, largest: bool) -> Array:
    """Sorts the last axis. Ties go to the lower position, and NaN is the largest."""
    if not largest:
        return x.argsort(kind="stable")
    order: Array = x.shape[-1] - 1 - x[..., ::-1].argsort(kind="stable")[..., ::-1]
    return order


def _best(shape: tuple[int, ...], lod: Lod) -> dict[str, Output]:
    return {"Out": Output(shape, lod=lod), "Indices": Output(shape, "int64", lod)}


def _selecting(plan: Plan, longest: int, k: int) -> Plan:
    """Adds the cost of sorting the best `k` of rows that have at most `longest` values."""
    if kept := math.prod(plan.outputs["Out"].shape):
        plan.steps = 8 * kept * min(k, longest).bit_length()
        plan.scratch = 16 * min(8 * k, longest)
    return plan


def _check_count(count: int) -> None:
    if count > _MOST_RANKED:
        raise TooLargeError(f"X has {count} values to rank, but may have at most {_MOST_RANKED}")


def _checked_lengths(given: Array, count: int, steps: int) -> Array:
    if given.shape not in ((count,), (count, 1)):
        raise InvalidArgumentError(
            f"Length has shape {list(given.shape)}, but must be [{count}] or [{count}, 1]: "
            "one for each sequence of X"
        )
    # A copy, so that no later write can mislead the kernel.
    lengths = given.flatten()
    wrong = (lengths < 0) | (lengths > steps)
    if wrong.any():
        at = int(wrong.argmax())
        raise InvalidArgumentError(
            f"Length[{at}] = {lengths[at]}, but must be from 0 to dimension 1 of X ({steps})"
        )
    return lengths


def _cut_to_kept(
    outer: Lod, tokens: Array, scores: Array, confidence: Array, offsets: Array
) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    kept, lod = offsets.item(-1), (*outer, offsets)
    return {
        "Out": trusted_tensor(first_rows(tokens, kept), lod),
        "Scores": trusted_tensor(first_rows(scores, kept), lod),
        "Confidence": trusted_tensor(confidence, outer),
    }
