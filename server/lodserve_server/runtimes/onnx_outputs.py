"""Turns the outputs that ONNX Runtime gives as Python lists into tensors."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lodserve_proto.dtypes import NUMERIC, NUMPY_DTYPES, Array
from lodserve_proto.wording import shown
from lodserve_server.runtimes.model import ModelPort
from lodserve_server.runtimes.onnx_files import zipmap_keys

DTYPES = {f"tensor({name})": name for name in (*NUMERIC, "string")}
DTYPES |= {"tensor(float)": "float32", "tensor(double)": "float64"}
_MAPS = re.compile(r"seq\(map\(\w+,\s*tensor\(float\)\)\)")


class Converted(NamedTuple):
    """A tensor that is made from the model's output `source`."""

    port: ModelPort
    source: str
    convert: Callable[[Any], Array]
    description: str


def converted_outputs(node: Any, path: Path) -> list[Converted]:
    """Returns the tensors that stand for an output of another type, if any can."""
    name = node.name
    if _MAPS.fullmatch(node.type):
        orders = zipmap_keys(path)
        is_known = len(orders) == 1
        columns = shown(orders[0]) if is_known else "its classes" if orders else "its sorted keys"
        port = ModelPort(name, "float32", (-1, len(orders[0]) if is_known else -1))
        said = f"the maps of {name} become rows, with columns for {columns}"
        return [Converted(port, name, partial(_rows, orders), said)]
    if node.type.startswith("seq(") and (dtype := DTYPES.get(node.type[4:-1])):
        lengths = ModelPort(f"{name}.lengths", "int64", (-1,))
        said = f"the tensors of {name} are concatenated, and {lengths.name} has each one's rows"
        return [
            Converted(ModelPort(name, dtype, ()), name, partial(_concatenated, dtype), said),
            Converted(lengths, name, _lengths, said),
        ]
    return []


def _rows(orders: Sequence[Sequence[str | int]], maps: list[dict[Any, float]]) -> Array:
    """ONNX Runtime sorts a map's keys, so the classes' own order has to come from the file."""
    keys = maps[0].keys() if maps else set()
    order = next((each for each in orders if set(each) == keys or not maps), list(keys))
    values = np.array([[row[key] for key in order] for row in maps], np.float32)
    return values.reshape(len(maps), len(order))


def _alike(tensors: list[Array]) -> list[Array]:
    """Tensors whose rows differ in shape are flattened, so that they can be concatenated."""
    is_ragged = len({tensor.shape[1:] for tensor in tensors}) > 1
    return [tensor.ravel() if is_ragged else np.atleast_1d(tensor) for tensor in tensors]


def _concatenated(dtype: str, tensors: list[Array]) -> Array:
    return np.concatenate(_alike(tensors) or [np.empty(0, NUMPY_DTYPES.get(dtype, object))])


def _lengths(tensors: list[Array]) -> Array:
    return np.array([len(tensor) for tensor in _alike(tensors)], np.int64)
