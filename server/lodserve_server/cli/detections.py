"""A detector's result, as a table and as boxes on its images."""

import colorsys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lodserve_proto.codec import image_slots
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.v1.target_pb2 import Target
from lodserve_server.cli.tensor_files import replacing
from lodserve_server.cli.terminal import escaped, print_lines, print_table
from lodserve_server.pipelines.image_formats import ImageSource, is_file

SLOTS = ("Out", "Labels")

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".avif": "AVIF"}


class Detection(NamedTuple):
    label: str
    class_id: float
    score: float
    box: list[float]


def image_slot(target: Target) -> str:
    """Returns the name of the target's first image input, or "" if it has none."""
    return next(iter(image_slots(target)), "")


def picture_paths(path: Path, count: int, sources: Sequence[Path]) -> list[Path]:
    """Returns the path of each image's drawing. Raises an error if they cannot be made."""
    if path.suffix.lower() not in _FORMATS:
        raise InvalidArgumentError(f"{path}: the name must end in {', '.join(_FORMATS)}")
    if find_spec("PIL") is None:
        raise InvalidArgumentError("--draw needs Pillow: pip install pillow")
    paths = [path] if count == 1 else [path.with_stem(f"{path.stem}-{n}") for n in range(count)]
    originals = {source.resolve() for source in sources}
    if clashes := [each for each in paths if each.resolve() in originals]:
        raise InvalidArgumentError(f"--draw would replace the input {clashes[0]}")
    return paths


def read_detections(result: Mapping[str, Tensor], images: int) -> list[list[Detection]] | None:
    """Returns each image's detections, or None unless `Out` is [K, 6] with a sequence per image."""
    out, labels = map(result.get, SLOTS)
    if out is None or out.data.shape[1:] != (6,) or out.data.dtype.kind != "f":
        return None
    rows = out.data.tolist()
    offsets = out.lod[-1].tolist() if out.lod else [0, len(rows)]
    if len(offsets) != images + 1 or (labels is not None and labels.data.shape != (len(rows),)):
        return None
    names = [f"class {row[0]:g}" for row in rows] if labels is None else labels.data.tolist()
    found = [Detection(str(n), r[0], r[1], r[2:]) for n, r in zip(names, rows, strict=True)]
    return [found[offsets[index] : offsets[index + 1]] for index in range(images)]


def print_detections(title: str, found: Sequence[Detection]) -> None:
    print_lines([f"{title}: {len(found) or 'no'} detection{'s' * (len(found) != 1)}"])
    if found:
        rows = ([d.label, f"{d.score:.3f}", *(f"{edge:.0f}" for edge in d.box)] for d in found)
        print_table(["Label", "Score", "Left", "Top", "Right", "Bottom"], rows)


def draw(path: Path, image: ImageSource, found: Sequence[Detection]) -> None:
    """Saves the image with its boxes. Lines and text scale with it; better scores lie on top."""
    from PIL import Image, ImageDraw, ImageFont

    from lodserve_server.pipelines.image_decoding import EncodedImage

    pixels = EncodedImage(image, "the image").decode()[0] if is_file(image) else image
    channels = np.atleast_3d(pixels)[..., :3].astype(np.uint8)
    picture = Image.fromarray(np.broadcast_to(channels, (*channels.shape[:2], 3)))
    pen, longest = ImageDraw.Draw(picture), max(picture.size)
    font, width = ImageFont.load_default(max(longest // 36, 11)), max(longest // 250, 2)
    drawable = sorted((d for d in found if np.isfinite([d.class_id, *d.box]).all()), key=_score)
    corners = [
        np.sort(np.clip(np.reshape(d.box, (2, 2)), 0, np.subtract(picture.size, 1)), axis=0)
        for d in drawable
    ]
    for detection, box in zip(drawable, corners, strict=True):
        pen.rectangle(box.ravel().tolist(), outline=_colour(detection), width=width)
    tags: list[tuple[float, float, float, float]] = []
    for detection, ((left, top), _) in zip(drawable[::-1], corners[::-1], strict=True):
        text = f"{escaped(detection.label)} {detection.score:.2f}"
        across, down = np.add(pen.textbbox((0, 0), text, font)[2:], 2 * width)
        x, y = max(min(left, picture.width - across), 0), top - down if top >= down else top
        # Move the tag below any tag that it would overlap.
        for x1, y1, x2, y2 in sorted(tags, key=lambda tag: tag[1]):
            if x < x2 and x1 < x + across and y < y2 and y1 < y + down:
                y = y2
        tags.append((x, y, x + across, y + down))
        pen.rectangle(tags[-1], _colour(detection))
        pen.text((x + width, y + width // 2), text, "black", font)
    with replacing(path) as file:
        picture.save(file, _FORMATS[path.suffix.lower()], quality=88)


def _score(detection: Detection) -> float:
    return detection.score


def _colour(detection: Detection) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of nearby classes apart."""
    hue = (detection.class_id * 0.618034 + 0.15) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1))
