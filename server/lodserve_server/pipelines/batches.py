"""Joins requests along their outermost level, and splits the result again.

An item is an image, a sequence of the outermost LoD level, or a row where there is no LoD.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, combinations, pairwise
from typing import Any

import numpy as np

from lodserve_kernels.signature import Signature
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_server.pipelines.image_formats import count_images
from lodserve_server.pipelines.joining import concatenate
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.steps.images import ImageStep


def count_items(pipeline: Pipeline, arguments: Mapping[str, Any]) -> int | None:
    """Returns the request's number of items. If its inputs disagree, None makes it run alone."""
    counts = {
        count_images(arguments[name], step.frame_format(arguments).pixel_format)
        if isinstance(step := pipeline.steps.get(name), ImageStep)
        else _count(arguments[name])
        for name in pipeline.signature.inputs
    }
    return counts.pop() if len(counts) == 1 else None


def joining_key(signature: Signature, arguments: Mapping[str, Any]) -> Hashable:
    """Returns a key that is equal for requests that can be joined."""
    tensors = [arguments[name] for name in signature.inputs]
    forms = [(t.data.shape[1:], len(t.lod)) for t in tensors if isinstance(t, Tensor)]
    # The key records which inputs have more rows than others. Otherwise one request's extra rows
    # could make up for another's missing rows, and a step would pair data from two callers.
    rows = [len(t.data) for t in tensors if isinstance(t, Tensor)]
    order = [(a > b) - (a < b) for a, b in combinations(rows, 2)]
    return (*forms, *order, repr([arguments[name] for name in signature.attrs]))


def join(signature: Signature, requests: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    joined = dict(requests[0])
    for name, slot in signature.inputs.items():
        parts = [request[name] for request in requests]
        joined[name] = [t for part in parts for t in part] if slot.is_list else concatenate(parts)
    return joined


def split(outputs: Mapping[str, Tensor], counts: Sequence[int]) -> list[dict[str, Tensor]]:
    for name, tensor in outputs.items():
        if _count(tensor) != sum(counts):
            raise InvalidArgumentError(
                f"output {name} has no row or outermost sequence for each item of a batch"
            )
    return [
        {name: _slice(tensor, begin, end) for name, tensor in outputs.items()}
        for begin, end in pairwise(accumulate(counts, initial=0))
    ]


def _count(value: Tensor) -> int | None:
    if value.lod:
        return len(value.lod[0]) - 1
    return len(value.data) if value.data.ndim else None


def _slice(tensor: Tensor, begin: int, end: int) -> Tensor:
    lod = []
    for level in tensor.lod:
        lod.append(offsets_of(np.diff(level[begin : end + 1])))
        begin, end = level[begin], level[end]
    return trusted_tensor(tensor.data[begin:end], tuple(lod))
