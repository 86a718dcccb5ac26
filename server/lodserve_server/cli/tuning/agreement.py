"""Judges a candidate's results against the reference's, by a measure that fits each output."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.tensor import Tensor
from lodserve_server.cli.tuning import measures
from lodserve_server.cli.tuning.results import Result

_Pairs = list[tuple[Array, Array]]
# Each sample starts new tracks, so the ids only repeat the order of the boxes.
_NOT_JUDGED = ("TrackIds",)
# These only repeat how the boxes came out, so a box at the threshold would decide alone.
_BOOKKEEPING = ("RoisNum", "NmsRoisNum", "Index")
# These have a row for each image, even where each image happens to have one box.
_BY_IMAGE = ("SourceSize", "Frame")
_LEAST_EMBEDDING = 16


class Agreement(NamedTuple):
    output: str
    measure: str
    value: float
    least: float

    @property
    def passes(self) -> bool:
        return self.value >= self.least - 1e-9


class Judge:
    """The reference's results on all the samples settle what kind each output is."""

    def __init__(self, reference: Sequence[Result], least: float | None = None) -> None:
        self._least, self._names = least, reference[0].names
        columns = {n: [each.outputs[n] for each in reference] for n in reference[0].outputs}
        self._boxes = [name for name, column in columns.items() if _are_boxes(name, column)]
        # By output, the detections whose rows it shares.
        self._follows = {
            name: boxes
            for boxes in reversed(self._boxes)
            for name, column in columns.items()
            if name not in (*self._boxes, *_BY_IMAGE)
            and all(map(_shares_rows, column, columns[boxes]))
        }
        ragged = [n for n, of in self._follows.items() if _is_ragged(columns[n], columns[of])]
        self._masks = [name for name in ragged if _are_runs(name, columns[name][0])]
        left_out = {*_NOT_JUDGED, *ragged, *_BOOKKEEPING * bool(self._boxes)} - {*self._masks}
        self.skipped = [name for name in columns if name in left_out]
        self._others = [n for n in columns if n not in (*self._boxes, *self._masks, *left_out)]
        self._texts = [
            name for name in self._others if dtype_name(columns[name][0].data) == "string"
        ]

    def finds_something(self, result: Result) -> bool:
        outputs = {name: tensor.data for name, tensor in result.outputs.items()}
        if self._boxes:
            clear = result.threshold + measures.SCORE_MARGIN
            return any((outputs[name][:, 1] >= clear).any() for name in self._boxes)
        if result.rankings:
            return any(classes.data.size for classes, _ in result.rankings.values())
        if self._texts:
            return any(text.strip() for name in self._texts for text in outputs[name].flat)
        return any(outputs[name].size for name in self._others)

    def compare(self, reference: Sequence[Result], found: Sequence[Result]) -> list[Agreement]:
        """The agreement that is furthest from passing comes first."""
        with np.errstate(all="ignore"):
            seen = [
                Agreement(output, how, value, self._bar(how))
                for output, how, value in self._compare(list(zip(reference, found, strict=True)))
            ]
        return sorted(seen, key=lambda a: (a.passes, (a.value - 1) / max(1 - a.least, 1e-9)))

    def _bar(self, measure: str) -> float:
        return measures.LEAST[measure] if self._least is None else self._least

    def _compare(self, both: list[tuple[Result, Result]]) -> Iterator[tuple[str, str, float]]:
        rows = {}
        for name in self._boxes:
            value, rows[name] = _match(name, both)
            yield name, "boxes", value
        for name in self._masks:
            yield name, "masks", _masks(name, both, rows[self._follows[name]])
        for name in both[0][0].rankings:
            pairs = [
                [(a.rankings[name][i].data, b.rankings[name][i].data) for a, b in both]
                for i in (0, 1)
            ]
            yield from ((name, *each) for each in _ranking(*pairs))
        for name in self._others:
            arrays = [(a.outputs[name].data, b.outputs[name].data) for a, b in both]
            if of := self._follows.get(name):
                if not all(_shares_rows(b.outputs[name], b.outputs[of]) for _, b in both):
                    yield name, "exact", 0.0
                    continue
                arrays = [(a[i], b[j]) for (a, b), (i, j) in zip(arrays, rows[of], strict=True)]
            if name in self._texts and name not in self._names:
                texts = [["\n".join(pair[side].flat) for pair in arrays] for side in (0, 1)]
                yield name, "characters", measures.characters(*texts)
            else:
                yield from ((name, *each) for each in _arrays(arrays))


def _are_boxes(name: str, column: Sequence[Tensor]) -> bool:
    return all(
        tensor.data.dtype.kind == "f"
        and tensor.data.shape[1:] == (6,)
        and (tensor.data[:, 0] % 1 == 0).all()
        and (tensor.lod or name == "Out")
        for tensor in column
    )


def _shares_rows(tensor: Tensor, boxes: Tensor) -> bool:
    """An output has a row for each box, or a sequence for each box, as a mask's runs have."""
    if len(tensor.lod) > len(boxes.lod):
        return len(tensor.lod[len(boxes.lod)]) - 1 == len(boxes.data)
    return tensor.data.shape[:1] == boxes.data.shape[:1]


def _is_ragged(column: Sequence[Tensor], boxes: Sequence[Tensor]) -> bool:
    return len(column[0].lod) > len(boxes[0].lod)


def _are_runs(name: str, tensor: Tensor) -> bool:
    return name == "Masks" and tensor.data.dtype.kind == "i" and tensor.data.shape[1:] == (3,)


def _images(boxes: Tensor) -> list[tuple[int, int]]:
    return list(pairwise(boxes.lod[-1].tolist() if boxes.lod else [0, len(boxes.data)]))


def _match(
    name: str, both: Sequence[tuple[Result, Result]]
) -> tuple[float, list[tuple[list[int], list[int]]]]:
    """Returns the agreement, and for each sample the matched rows of both sides."""
    credit, count, rows = 0.0, 0, list[tuple[list[int], list[int]]]()
    for wanted, found in both:
        a, b = wanted.outputs[name], found.outputs[name]
        rows.append(([], []))
        if b.data.shape[1:] != (6,) or len(_images(a)) != len(_images(b)):
            count += max(len(a.data), 1)
            continue
        for (i, end), (j, other_end) in zip(_images(a), _images(b), strict=True):
            matching = measures.match_boxes(a.data[i:end], b.data[j:other_end], wanted.threshold)
            credit, count = credit + matching.credit, count + matching.total
            rows[-1][0].extend(i + row for row, _ in matching.pairs)
            rows[-1][1].extend(j + row for _, row in matching.pairs)
    return credit / count if count else 1.0, rows


def _masks(
    name: str, both: Sequence[tuple[Result, Result]], rows: Sequence[tuple[list[int], list[int]]]
) -> float:
    """The mean agreement of the matched detections' masks."""
    each = []
    for results, matched in zip(both, rows, strict=True):
        wanted, found = (result.outputs[name].sequences() for result in results)
        each += [measures.mask(wanted[i], found[j]) for i, j in zip(*matched, strict=True)]
    return fmean(each) if each else 1.0


def _joined(pairs: _Pairs) -> tuple[Array, Array]:
    """Both sides as rows. Samples whose last axes differ give rows of one value."""
    widths = {a.shape[-1] if a.ndim > 1 else 1 for a, _ in pairs}
    width = widths.pop() if len(widths) == 1 else 1
    wanted, found = (np.concatenate([p[side].reshape(-1, width) for p in pairs]) for side in (0, 1))
    if wanted.dtype.kind == "f":
        return wanted.astype(np.float64), found.astype(np.float64)
    return wanted, found


def _comparable(pairs: _Pairs) -> tuple[_Pairs, float]:
    """The samples whose shapes agree, and their share of those that hold anything."""
    filled = [(a, b) for a, b in pairs if a.size or b.size]
    alike = [(a, b) for a, b in filled if (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind)]
    return alike, len(alike) / len(filled) if filled else 1.0


def _ranking(classes: _Pairs, scores: _Pairs) -> Iterator[tuple[str, float]]:
    (classes, share), (scores, _) = _comparable(classes), _comparable(scores)
    if not classes:
        yield "top class", share
        return
    (wanted, found), (wanted_scores, found_scores) = _joined(classes), _joined(scores)
    yield "top class", share * measures.top_class(wanted, wanted_scores, found[:, 0])
    yield "scores", share * measures.scores(wanted_scores, found_scores)


def _arrays(pairs: _Pairs) -> Iterator[tuple[str, float]]:
    pairs, share = _comparable(pairs)
    if not pairs:
        yield "exact", share
        return
    wanted, found = _joined(pairs)
    width = wanted.shape[1]
    if wanted.dtype.kind != "f":
        yield "exact", share * float((wanted == found).mean())
    elif width > 1 and measures.are_probabilities(wanted) and np.allclose(wanted.sum(1), 1, 1e-3):
        order = np.argsort(-wanted, 1)
        ranked = np.take_along_axis(wanted, order, 1)
        yield "top class", share * measures.top_class(order, ranked, found.argmax(1))
        yield "scores", share * measures.scores(wanted, found)
    elif width >= _LEAST_EMBEDDING and np.allclose(np.linalg.norm(wanted, axis=1), 1, 1e-3):
        yield "cosine", share * measures.cosine(wanted, found)
    else:
        yield "values", share * measures.values(wanted, found)
