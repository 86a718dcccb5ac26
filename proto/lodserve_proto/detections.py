"""A detector's outputs as named arrays, and as JSON."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import plain, shown

_MOST_LABELS_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """What was found in one image, in its own pixels. Each array has a row for each detection."""

    boxes: Array  # [K, 4]: left, top, right, bottom
    scores: Array
    classes: Array
    labels: Array
    rows: Array  # Each detection's row in the call's outputs.
    keypoints: Array | None = None  # [K, P, 3]: x, y, score
    corners: Array | None = None  # [K, 4, 2]
    track_ids: Array | None = None
    mask_runs: list[Array] | None = None  # [R, 3] for each: y, first x, last x + 1
    image_size: tuple[int, int] | None = None  # Height and width.

    @cached_property
    def masks(self) -> Array | None:
        """Bool [K, H, W], expanded from `mask_runs` on first use."""
        if self.mask_runs is None:
            return None
        if self.image_size is None:
            raise InvalidArgumentError(
                "masks need the output SourceSize; if the call names its outputs, add that one"
            )
        masks = np.zeros((len(self), *self.image_size), bool)
        for mask, runs in zip(masks, self.mask_runs, strict=True):
            fill_runs(mask, runs)
        return masks

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        counts = Counter(self.labels.tolist())
        found = [f"{n} {shown(label)}" for label, n in counts.most_common(_MOST_LABELS_SHOWN)]
        found += ["..."] * (len(counts) > _MOST_LABELS_SHOWN)
        optional = {
            "keypoints": self.keypoints,
            "corners": self.corners,
            "masks": self.mask_runs,
            "track_ids": self.track_ids,
        }
        has = ", ".join(name for name, value in optional.items() if value is not None)
        return f"<Detections: {', '.join(found) or 'none'}{has and f'; with {has}'}>"


class Outputs(dict[str, Tensor]):
    """A call's outputs by slot."""

    def detections(self, *, sort: bool = True) -> list[Detections]:
        """One Detections for each image, best first. `sort=False` keeps the served order."""
        return read_detections(self, sort=sort)


def fill_runs(mask: Array, runs: Array) -> None:
    """Sets the pixels of `runs` in a contiguous bool [H, W], and touches no others."""
    height, width = mask.shape
    y, first, end = runs.astype(np.int64).T
    if ((y < 0) | (y >= height) | (first < 0) | (end < first) | (end > width)).any():
        raise InvalidArgumentError(f"Masks has a run outside its image of {width}x{height}")
    pixels, ones = mask.reshape(-1).data, np.ones(width, bool).data
    for start, length in zip((y * width + first).tolist(), (end - first).tolist(), strict=True):
        pixels[start : start + length] = ones[:length]


def read_detections(outputs: Mapping[str, Tensor], *, sort: bool = True) -> list[Detections]:
    """Raises InvalidArgumentError, with the reason, if the outputs are not a detector's."""
    out = outputs.get("Out")
    if out is None:
        raise InvalidArgumentError(
            f"detections need the output Out, but the result has "
            f"{', '.join(map(plain, outputs)) or 'no outputs'}: "
            "the target is no detector, or the call named its outputs and left Out out"
        )
    table = _checked(outputs, "Out", "f", "K", 6)
    count = len(table)
    offsets = out.lod[-1].tolist() if out.lod else [0, count]
    with np.errstate(invalid="ignore"):
        classes = np.where(np.isfinite(table[:, 0]), table[:, 0], -1).astype(np.int64)
    columns = {
        "boxes": table[:, 2:],
        "scores": table[:, 1],
        "classes": classes,
        "labels": _labels(outputs, classes),
    }
    if "Keypoints" in outputs:
        columns["keypoints"] = _checked(outputs, "Keypoints", "f", count, "P", 3)
    if "Corners" in outputs:
        columns["corners"] = _checked(outputs, "Corners", "f", count, 4, 2)
    if "TrackIds" in outputs:
        columns["track_ids"] = _checked(outputs, "TrackIds", "iu", count)
    runs = _mask_runs(outputs, count) if "Masks" in outputs else None
    sizes = None
    if "SourceSize" in outputs:
        sizes = _checked(outputs, "SourceSize", "iu", len(offsets) - 1, 2).tolist()

    images = []
    for image, (begin, end) in enumerate(pairwise(offsets)):
        rows = np.arange(begin, end)
        if sort:
            rows = rows[np.argsort(-table[rows, 1], kind="stable")]
        images.append(
            Detections(
                **{field: column[rows] for field, column in columns.items()},
                rows=rows,
                mask_runs=None if runs is None else [runs[row] for row in rows],
                image_size=None if sizes is None else tuple(sizes[image]),
            )
        )
    return images


def other_outputs(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the outputs that `read_detections` does not cover."""
    covered = {"Out", "Labels", "Keypoints", "Corners", "TrackIds", "Masks", "SourceSize"}
    if has_text_lines(outputs):
        covered |= {"Text", "Confidence"}
    return {slot: tensor for slot, tensor in outputs.items() if slot not in covered}


def has_text_lines(outputs: Mapping[str, Tensor]) -> bool:
    """Whether the detections' labels are text that was read, not the names of classes."""
    return "Text" in outputs and "Labels" not in outputs


def detections_json(found: Detections) -> list[dict[str, Any]]:
    """Returns an object for each detection. A number that is not finite becomes null."""
    columns = {
        "label": found.labels.tolist(),
        "class": found.classes.tolist(),
        "score": _numbers(found.scores),
        "box": _numbers(found.boxes),
    }
    if found.keypoints is not None:
        columns["keypoints"] = _numbers(found.keypoints)
    if found.corners is not None:
        columns["corners"] = _numbers(found.corners)
    if found.track_ids is not None:
        columns["track_id"] = found.track_ids.tolist()
    if found.mask_runs is not None:
        size = found.image_size and list(found.image_size)
        columns["mask"] = [{"size": size, "runs": runs.tolist()} for runs in found.mask_runs]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _numbers(array: Array) -> Any:
    """Seven digits are what float32 holds, so 0.8 is not written as 0.800000011920929."""
    flat = [float(f"{x:.7g}") if math.isfinite(x) else None for x in array.ravel().tolist()]
    return np.array(flat, object).reshape(array.shape).tolist()


def _checked(outputs: Mapping[str, Tensor], slot: str, kinds: str, *shape: int | str) -> Array:
    """A letter in `shape` stands for any size."""
    data = outputs[slot].data
    fits = data.ndim == len(shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(shape, data.shape, strict=True)
    )
    if not fits or data.dtype.kind not in kinds:
        kind = {"f": "floats", "i": "integers", "O": "strings"}[kinds[0]]
        raise InvalidArgumentError(
            f"detections need {slot} to be {kind} of shape [{', '.join(map(str, shape))}], "
            f"but it is {dtype_name(data)} {list(data.shape)}"
        )
    return data


def _labels(outputs: Mapping[str, Tensor], classes: Array) -> Array:
    slot = "Text" if has_text_lines(outputs) else "Labels"
    if slot not in outputs:
        return np.array([f"class {number}" for number in classes.tolist()], object)
    names = _checked(outputs, slot, "Oiuf", len(classes)).tolist()
    return np.array(
        [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names],
        object,
    )


def _mask_runs(outputs: Mapping[str, Tensor], count: int) -> list[Array]:
    _checked(outputs, "Masks", "iu", "R", 3)
    masks = outputs["Masks"]
    if not masks.lod or len(masks.lod[-1]) != count + 1:
        raise InvalidArgumentError(
            f"detections need Masks to have a sequence of runs for each of Out's {count} rows"
        )
    return masks.sequences()
