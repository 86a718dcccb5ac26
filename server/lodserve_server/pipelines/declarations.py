"""The [inputs] and [attrs] tables of pipeline.toml."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from lodserve_kernels.signature import ANY_DEPTH, ANY_RANK, Attr, Slot
from lodserve_proto.attributes import Scalar, as_attributes
from lodserve_proto.dtypes import NUMERIC, TEXT
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.pipelines.table import Table

_TYPES = ("image", *NUMERIC, *TEXT)
_ATTR_KINDS: dict[str, type[Scalar]] = {"bool": bool, "int": int, "float": float, "string": str}
_IMAGE_DOC = "Encoded images (JPEG, PNG, WebP, BMP), or uint8 RGB frames."


@dataclass(frozen=True)
class InputDeclaration:
    slot: Slot
    example: Tensor
    is_image: bool = False
    may_reduce: bool = False


def read_input(name: str, value: object) -> InputDeclaration:
    table = Table({"type": value} if isinstance(value, str) else value)
    kind = table.require("type", str)
    if kind not in _TYPES:
        raise InvalidArgumentError(unknown_name("type", kind, _TYPES))
    if kind == "image":
        table.allow(["type", "doc", "reduce"])
        slot = Slot(
            name, table.get("doc", _IMAGE_DOC), ("bytes", "uint8"), (0, 4), (0, 0), is_list=True
        )
        noise = np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8)
        return InputDeclaration(slot, Tensor(noise), True, table.get("reduce", True))

    table.allow(["type", "doc", "shape", "lod_levels", "example", "example_lod"])
    shape = table.find("shape", list)
    if shape is None and kind in TEXT:
        shape = [-1]
    if shape and not all(type(size) is int and (size == -1 or size > 0) for size in shape):
        raise InvalidArgumentError(f"shape = {shown(shape)}, but must hold sizes, or -1 for any")
    levels = table.integer("lod_levels", 0, least=0)
    slot = Slot(
        name,
        table.get("doc", ""),
        (kind,),
        ANY_RANK if shape is None else (len(shape), len(shape)),
        (levels, levels) if "lod_levels" in table.values else ANY_DEPTH,
        shape=None if shape is None else tuple(shape),
    )
    data: Any = table.values.get("example")
    if data is None:
        sizes = [abs(size) for size in ([1] if shape is None else shape)]
        texts = {"string": "A few words to warm up with.", "bytes": b""}
        data = np.full(sizes, texts.get(kind, 0), object if kind in TEXT else kind)
    example = Tensor(data)
    one_sequence = [*[[0, 1]] * (levels - 1), [0, *example.data.shape[:1]]] if levels else []
    if kind == "bytes":
        example = Tensor([i.encode() if isinstance(i, str) else i for i in example.data.flat])
    return InputDeclaration(slot, Tensor(example.data, table.get("example_lod", one_sequence)))


def read_attr(name: str, value: object) -> tuple[Attr, bool]:
    """The attribute, and whether its type was stated rather than taken from its default."""
    keys = ["default", "type", "doc", "minimum", "maximum", "choices"]
    table = Table(value if isinstance(value, dict) else {"default": value}, keys)
    default = as_attributes({name: table.values.get("default")}).get(name)
    if default is None:
        raise InvalidArgumentError("the key default is missing")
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
    attr = Attr(
        name,
        kind,
        table.get("doc", ""),
        is_list=is_list,
        minimum=table.find("minimum", float) if kind in (int, float) else None,
        maximum=table.find("maximum", float) if kind in (int, float) else None,
        choices=tuple(table.get("choices", list[Any]())),
    )
    return dataclasses.replace(attr, default=attr.check(default)), stated is not None
