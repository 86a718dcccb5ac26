"""Draws detections on a picture. Importing this module needs Pillow."""

import colorsys
import math
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from lodserve_proto.detections import Detections, fill_runs
from lodserve_proto.dtypes import Array
from lodserve_server.cli.fonts import font_for
from lodserve_server.cli.terminal import escaped

_Colour = tuple[int, ...]

_MASK_OPACITY = 115
_LONGEST_TAG = 60
_LEAST_KEYPOINT_SCORE = 0.5
# Pillow's lines have jagged edges, so they are drawn this many times as large, and reduced.
_OVERSAMPLING = 3

_COCO_POINTS = 17
# Each colour has chains of COCO's points: the head and the trunk, the left limbs, the right limbs.
_LIMBS: dict[_Colour, list[tuple[int, ...]]] = {
    (120, 255, 140): [(3, 1, 0, 2, 4), (5, 6, 12, 11, 5)],
    (70, 190, 255): [(5, 7, 9), (11, 13, 15)],
    (255, 150, 60): [(6, 8, 10), (12, 14, 16)],
}


def draw(picture: Image.Image, found: Detections, *, is_text: bool = False) -> None:
    """Draws on an RGB picture. Lines and tags scale with it, and better scores lie on top.

    With `is_text`, each label is written over the line that it was read from.
    """
    width = max(max(picture.size) // 250, 2)
    best_first = [
        row
        for row in np.argsort(-found.scores, kind="stable")
        if np.isfinite(found.boxes[row]).all()
    ]
    colours = _colours(found)
    boxes = np.sort(np.clip(found.boxes.reshape(-1, 2, 2), 0, np.subtract(picture.size, 1)), axis=1)
    if found.mask_runs is not None:
        for row in best_first[::-1]:
            _mask(picture, found.mask_runs[row], colours[row])
    tags, lines = [], []
    for row in best_first[::-1]:
        corners = None if found.corners is None else _near(picture, found.corners[row])
        if is_text:
            upright = boxes[row].ravel()[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
            lines.append((upright if corners is None else corners, found.labels[row]))
            continue
        if corners is None:
            ImageDraw.Draw(picture).rectangle(
                boxes[row].ravel().tolist(), None, colours[row], width
            )
            anchor = boxes[row, 0]
        else:
            _stroke(picture, corners[[0, 1, 2, 3, 0]], colours[row], width)
            anchor = corners[corners[:, 1].argmin()]
        if found.keypoints is not None:
            _skeleton(picture, found.keypoints[row], colours[row], width)
        tags.append((anchor, _tag_text(found, row), colours[row]))
    _text_lines(picture, lines)
    _tags(picture, tags[::-1], width)


def _colours(found: Detections) -> list[_Colour]:
    """A track has a colour of its own, and any other detection has its class's."""
    keys = found.classes
    if found.track_ids is not None:
        keys = np.where(found.track_ids >= 0, found.track_ids, keys)
    # Steps of the golden ratio keep the hues of nearby numbers apart.
    hues = (keys * 0.618034 + 0.15) % 1
    return [tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1)) for hue in hues]


def _near(picture: Image.Image, points: Array) -> Array | None:
    """Returns the points, or None if one is not finite or lies far outside the picture."""
    return points if (np.abs(points) < 4 * max(picture.size)).all() else None


def _mask(picture: Image.Image, runs: Array, colour: _Colour) -> None:
    """Expands only the part of the picture that the runs cover."""
    runs = np.column_stack([runs[:, 0], runs[:, 1:].clip(0, picture.width)]).astype(np.int64)
    runs = runs[(runs[:, 0] >= 0) & (runs[:, 0] < picture.height) & (runs[:, 1] < runs[:, 2])]
    if len(runs):
        (top, left, _), (bottom, _, right) = runs.min(axis=0).tolist(), runs.max(axis=0).tolist()
        mask = np.zeros((bottom + 1 - top, right - left), bool)
        fill_runs(mask, runs - (top, left, left))
        picture.paste(colour, (left, top), Image.fromarray(mask * np.uint8(_MASK_OPACITY)))


def _stroke(picture: Image.Image, points: Array, colour: _Colour, width: float) -> None:
    """Draws a smooth line with round ends through the points. One point gives a dot."""
    low = np.clip(points.min(axis=0) - width, 0, picture.size).astype(int)
    high = np.clip(points.max(axis=0) + width + 1, 0, picture.size).astype(int)
    if (high <= low).any():
        return
    stencil = Image.new("L", ((high - low) * _OVERSAMPLING).tolist())
    pen, radius = ImageDraw.Draw(stencil), width * _OVERSAMPLING / 2
    places = (points - low) * _OVERSAMPLING
    pen.line(places.ravel().tolist(), 255, round(2 * radius))
    for place in places.tolist():
        pen.circle(place, radius - 0.5, 255)
    picture.paste(colour, tuple(low.tolist()), stencil.reduce(_OVERSAMPLING))


def _skeleton(picture: Image.Image, keypoints: Array, colour: _Colour, width: int) -> None:
    points = keypoints[:, :2]
    seen = [
        score >= _LEAST_KEYPOINT_SCORE and _near(picture, point) is not None
        for point, score in zip(points, keypoints[:, 2], strict=True)
    ]
    if len(points) == _COCO_POINTS:
        for limb_colour, chains in _LIMBS.items():
            for start, end in (limb for chain in chains for limb in pairwise(chain)):
                if seen[start] and seen[end]:
                    _stroke(picture, points[[start, end]], limb_colour, width)
    for point in points[np.array(seen, bool)]:
        _stroke(picture, point[None], (30, 30, 30), 2 * width + 3)
        _stroke(picture, point[None], colour, 2 * width + 1)


def _text_lines(picture: Image.Image, lines: list[tuple[Array, str]]) -> None:
    """Neighbouring lines overlap, so all the backgrounds are drawn before any text."""
    for corners, _ in lines:
        ImageDraw.Draw(picture).polygon(corners.ravel().tolist(), (255, 252, 232))
    for corners, _ in lines:
        _stroke(picture, corners[[0, 1, 2, 3, 0]], (245, 175, 110), max(*picture.size, 800) / 800)
    for corners, text in lines:
        _write_along(picture, corners, escaped(text))


def _write_along(picture: Image.Image, corners: Array, text: str) -> None:
    """`corners` run clockwise from the top left of the text, however it is turned."""
    across, down = corners[1] - corners[0], corners[3] - corners[0]
    length, height = math.hypot(*across), math.hypot(*down)
    low = np.clip(corners.min(axis=0), 0, picture.size).astype(int)
    high = np.clip(corners.max(axis=0) + 1, 0, picture.size).astype(int)
    if abs(across[0] * down[1] - across[1] * down[0]) < 1 or (high <= low).any():
        return
    size = round(min(max(height, 12), 200))
    font, tall = font_for(text, size), size * 3 // 2
    # The strip has the line's proportions, unless the text needs a longer one, which is squeezed.
    long = round(max(font.getlength(text) + size / 2, min(tall * length / height, 1 << 14)))
    strip = Image.new("L", (long, tall))
    ImageDraw.Draw(strip).text((size / 4, tall / 2), text, 255, font, "lm")
    strip = strip.resize((math.ceil(length), math.ceil(height)), Image.Resampling.LANCZOS)
    inverse = np.linalg.inv(np.column_stack([across / strip.width, down / strip.height]))
    matrix = np.column_stack([inverse, inverse @ (low - corners[0])]).ravel().tolist()
    stencil = strip.transform(
        (high - low).tolist(), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC
    )
    picture.paste((0, 0, 0), tuple(low.tolist()), stencil)


def _tag_text(found: Detections, row: int) -> str:
    text = f"{escaped(found.labels[row][:_LONGEST_TAG])} {found.scores[row]:.2f}"
    if found.track_ids is not None and found.track_ids[row] >= 0:
        return f"#{found.track_ids[row]} {text}"
    return text


def _tags(picture: Image.Image, tags: list[tuple[Array, str, _Colour]], padding: int) -> None:
    pen, size = ImageDraw.Draw(picture), max(max(picture.size) // 40, 11)
    down = size + 2 * padding
    placed: list[tuple[float, float, float, float]] = []
    for (left, top), text, colour in tags:
        font = font_for(text, size)
        across = font.getlength(text) + 2 * padding
        x, y = max(min(left, picture.width - across), 0), top - down if top >= down else max(top, 0)
        # Move the tag below any tag that it would overlap.
        for x1, y1, x2, y2 in sorted(placed, key=lambda tag: tag[1]):
            if x < x2 and x1 < x + across and y < y2 and y1 < y + down:
                y = y2
        placed.append((x, y, x + across, y + down))
        pen.rectangle(placed[-1], colour)
        pen.text((x + padding, y + down / 2), text, "black", font, "lm")
