"""The [inputs] and [attrs] tables of pipeline.toml."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodserve_kernels.pixel_formats import FORMAT_ATTRS
from lodserve_kernels.signature import ANY_DEPTH, ANY_RANK, Attr, Slot
from lodserve_proto.attributes import Scalar, as_attributes
from lodserve_proto.dtypes import NUMERIC, TEXT, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.pipelines.class_attrs import ClassAttr
from lodserve_server.pipelines.frames import FrameFormat
from lodserve_server.pipelines.image_formats import WHITE, Colour
from lodserve_server.pipelines.scope import Scope
from lodserve_server.pipelines.steps.labels import read_labels
from lodserve_server.pipelines.table import Table, inside

_TYPES = ("image", *NUMERIC, *TEXT)
_ATTR_KINDS: dict[str, type[Scalar]] = {"bool": bool, "int": int, "float": float, "string": str}
_MAX_EXAMPLE_ITEMS = 1 << 28
_IMAGE_DOC = "Encoded images (JPEG, PNG, WebP, AVIF, TIFF, GIF, BMP), or uint8 frames."
_BACKGROUNDS = {"white": WHITE, "black": (0, 0, 0), "none": None}


@dataclass(frozen=True)
class InputDeclaration:
    """One input of a pipeline, with the example that the dry run gives it."""

    slot: Slot
    example: Tensor
    is_image: bool = False
    # Whether a JPEG may be decoded at a reduced size.
    may_reduce: bool = False
    # What an encoded image's alpha is blended on. With None, it is dropped.
    background: Colour | None = WHITE
    # The format of frames, unless a request names another.
    frame_format: FrameFormat = dataclasses.field(default_factory=FrameFormat)


def read_input(name: str, value: object) -> InputDeclaration:
    table = Table(value if isinstance(value, dict) else {"type": value})
    kind = table.require("type", str)
    if kind not in _TYPES:
        raise InvalidArgumentError(unknown_name("type", kind, _TYPES))
    if kind == "image":
        table.allow(["type", "doc", "reduce", "background", *FrameFormat._fields])
        slot = Slot(
            name, table.get("doc", _IMAGE_DOC), ("bytes", "uint8"), (0, 4), (0, 0), is_list=True
        )
        given: dict[str, Any] = {
            attr.name: attr.check(text)
            for attr in FORMAT_ATTRS
            if (text := table.find(attr.name, str)) is not None
        }
        form = FrameFormat(**given)
        return InputDeclaration(
            slot, form.example(), True, table.get("reduce", True), _background(table), form
        )

    table.allow(["type", "doc", "shape", "lod_levels", "example", "example_shape", "example_lod"])
    shape = table.find("shape", list)
    if shape is None and kind in TEXT:
        shape = [-1]
    if shape and not all(type(size) is int and (size == -1 or size > 0) for size in shape):
        raise InvalidArgumentError(f"shape = {shown(shape)}, but must hold sizes, or -1 for any")
    if shape and len(shape) > ANY_RANK[1]:
        raise InvalidArgumentError(f"shape has {len(shape)} dimensions, of at most {ANY_RANK[1]}")
    levels = table.integer("lod_levels", 0, least=0)
    if levels > ANY_DEPTH[1]:
        raise InvalidArgumentError(f"lod_levels = {levels}, but must be at most {ANY_DEPTH[1]}")
    if levels and shape == []:
        raise InvalidArgumentError("shape = [] is a scalar, which cannot have a LoD")
    slot = Slot(
        name,
        table.get("doc", ""),
        (kind,),
        ANY_RANK if shape is None else (len(shape), len(shape)),
        (levels, levels) if "lod_levels" in table.values else ANY_DEPTH,
        shape=None if shape is None else tuple(shape),
    )
    with inside("example"):
        data = _example(table, kind, [1] if shape is None else shape)
        one_sequence = [*[[0, 1]] * (levels - 1), [0, *data.shape[:1]]] if levels else []
        example = Tensor(data, table.get("example_lod", one_sequence))
        slot.check(example)
    return InputDeclaration(slot, example)


def format_attrs(names: list[str], images: list[InputDeclaration]) -> list[Attr]:
    """The attributes that image inputs add to a pipeline, with the defaults that they share."""
    attrs = []
    for attr in FORMAT_ATTRS:
        if attr.name in names:
            first, *others = {getattr(image.frame_format, attr.name) for image in images}
            attrs.append(
                dataclasses.replace(attr, default=None if others else first, optional=True)
            )
    return attrs


def _background(table: Table) -> Colour | None:
    value = table.values.get("background", "white")
    if isinstance(value, str) and value in _BACKGROUNDS:
        return _BACKGROUNDS[value]
    is_triple = isinstance(value, list) and len(value) == 3
    if is_triple and all(type(part) is int and 0 <= part <= 255 for part in value):
        return value[0], value[1], value[2]
    raise InvalidArgumentError(
        f'background = {shown(value)}, but must be "white", "black", "none", '
        "or [red, green, blue] from 0 to 255"
    )


def _example(table: Table, kind: str, shape: list[int]) -> Array:
    if "example" in table.values:
        if "example_shape" in table.values:
            raise InvalidArgumentError("give example or example_shape, not both")
        data = Tensor(table.values["example"]).data
        if kind == "bytes" and data.dtype == object:
            data = np.array([item.encode() for item in data.flat], object).reshape(data.shape)
        return data
    sizes = table.get("example_shape", [abs(size) for size in shape])
    if len(sizes) > ANY_RANK[1] or not all(type(size) is int and size > 0 for size in sizes):
        raise InvalidArgumentError(f"example_shape = {shown(sizes)}, but must hold sizes above 0")
    if math.prod(sizes) > _MAX_EXAMPLE_ITEMS:
        raise InvalidArgumentError(f"shape {sizes} has more than {_MAX_EXAMPLE_ITEMS} elements")
    texts = {"string": "A few words to warm up with.", "bytes": b""}
    return np.full(sizes, texts.get(kind, 0), object if kind in TEXT else kind)


def read_attr(name: str, value: object, scope: Scope) -> tuple[Attr, bool]:
    """Returns the attribute, and whether its type was stated rather than taken from its default."""
    keys = ["default", "type", "doc", "minimum", "maximum", "choices", "labels"]
    table = Table(value if isinstance(value, dict) else {"default": value}, keys)
    default = as_attributes({name: table.values.get("default")}).get(name)
    if default is None:
        raise InvalidArgumentError("the key default is missing")
    if labels := table.find("labels", str):
        table.allow(["default", "doc", "labels"])
        names = read_labels(scope.file(labels))
        return ClassAttr.of(name, table.get("doc", ""), default, names), True
    stated = table.find("type", str)
    if stated is not None:
        is_list, kind = stated.endswith(" list"), _ATTR_KINDS.get(stated.removesuffix(" list"))
        if kind is None:
            known = [each + suffix for each in _ATTR_KINDS for suffix in ("", " list")]
            raise InvalidArgumentError(unknown_name("type", stated, known))
    elif isinstance(default, list):
        is_list, kind = True, type(default[0]) if default else int
    else:
        is_list, kind = False, type(default)
    if kind not in (int, float) and table.values.keys() & {"minimum", "maximum"}:
        raise InvalidArgumentError("minimum and maximum are only for numbers")
    any_item = Attr("choices", kind, "", is_list=True)
    any_item.check(choices := table.get("choices", list[Any]()))
    attr = Attr(
        name,
        kind,
        table.get("doc", ""),
        is_list=is_list,
        minimum=table.find("minimum", float),
        maximum=table.find("maximum", float),
        choices=tuple(choices),
    )
    return dataclasses.replace(attr, default=attr.check(default)), stated is not None
