"""A detector's result, as a table and drawn on its images."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from lodserve_kernels.pixel_formats import FORMAT_ATTRS
from lodserve_proto.codec import image_slots
from lodserve_proto.detections import Detections, other_outputs, read_detections
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.v1.target_pb2 import Target
from lodserve_server.cli.tensor_files import replacing
from lodserve_server.cli.tensor_text import heading, value_lines
from lodserve_server.cli.terminal import print_lines, print_table
from lodserve_server.pipelines.frames import FrameFormat
from lodserve_server.pipelines.image_formats import ImageSource, is_file

# More would push the table off the screen. One person's keypoints fit.
_MOST_COORDINATES = 51
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".avif": "AVIF"}


def image_slot(target: Target) -> str:
    """Returns the name of the target's first image input, or "" if it has none."""
    return next(iter(image_slots(target)), "")


def format_defaults(target: Target) -> dict[str, str]:
    """The attributes that set the format of the target's frames, each with its default or "".

    A pipeline may have an attribute of such a name for its own use, which has other choices.
    """
    ours = {attr.name: set(attr.choices) for attr in FORMAT_ATTRS}
    return {
        attr.name: attr.default_value.string_value
        for attr in target.attrs
        if attr.choices and {c.string_value for c in attr.choices} <= ours.get(attr.name, set())
    }


def frame_format(target: Target, attrs: Mapping[str, object]) -> FrameFormat:
    values = {name: attrs.get(name, value) for name, value in format_defaults(target).items()}
    return FrameFormat(**{name: str(value) for name, value in values.items() if value})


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


def for_images(result: Mapping[str, Tensor], count: int) -> list[Detections]:
    """Keeps the served order, which is a page's reading order and that of the other outputs."""
    found = read_detections(result, sort=False)
    if len(found) != count:
        raise InvalidArgumentError(
            f"detections need Out to have a sequence for each image ({count}), "
            f"but it has {len(found)}"
        )
    return found


def print_detections(title: str, found: Detections, *, is_text: bool) -> None:
    print_lines([f"{title}: {len(found) or 'no'} detection{'s' * (len(found) != 1)}"])
    columns = {
        "Text" if is_text else "Label": found.labels.tolist(),
        "Score": [f"{score:.3f}" for score in found.scores],
    }
    for side, edges in zip(("Left", "Top", "Right", "Bottom"), found.boxes.T, strict=True):
        columns[side] = [f"{edge:.0f}" for edge in edges]
    if found.track_ids is not None:
        columns["Track"] = [number if number >= 0 else "-" for number in found.track_ids]
    if found.mask_runs is not None:
        columns["Mask pixels"] = [np.sum(runs[:, 2] - runs[:, 1]) for runs in found.mask_runs]
    if found:
        print_table(list(columns), zip(*columns.values(), strict=True))


def lines_beyond_table(result: Mapping[str, Tensor]) -> Iterator[str]:
    """Yields the outputs that `print_detections` does not show."""
    others = other_outputs(result)
    for slot, tensor in result.items():
        has_points = slot in ("Keypoints", "Corners")
        if has_points and tensor.data.size > _MOST_COORDINATES:
            yield f"{heading(slot, tensor)}; --json prints its values"
        elif has_points or slot in others:
            yield from (heading(slot, tensor), *value_lines(tensor))


def save_picture(
    path: Path, image: ImageSource, found: Detections, form: FrameFormat, *, is_text: bool
) -> None:
    from PIL import Image

    from lodserve_server.cli.drawing import draw
    from lodserve_server.pipelines.image_decoding import EncodedImage

    if isinstance(image, np.ndarray) and not is_file(image):
        picture = Image.fromarray(form.as_rgb(image.astype(np.uint8), "the frame"))
    else:
        picture = Image.fromarray(EncodedImage(image, "the image").decode()[0])
    draw(picture, found, is_text=is_text)
    with replacing(path) as file:
        picture.save(file, _FORMATS[path.suffix.lower()], quality=88)
