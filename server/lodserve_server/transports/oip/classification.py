"""Triton's classification extension: an output's best classes, as `score:index[:label]`."""

import math
from collections.abc import Sequence

import numpy as np

from lodserve_kernels.limits import Limits
from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.dtypes import TEXT_DTYPES, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, trusted_tensor
from lodserve_proto.wording import shown
from lodserve_server.transports.oip.conventions import Parameters

PARAMETER = "classification"


def count_of(parameters: Parameters) -> int:
    """How many classes a requested output asks for. With 0, it asks for the tensor itself."""
    count = parameters.get(PARAMETER, 0)
    if type(count) is not int or count < 0:
        raise InvalidArgumentError(f"{PARAMETER} = {shown(count)}, but must be a count of classes")
    return count


def classified(tensor: Tensor, count: int, labels: Sequence[str], limits: Limits) -> Tensor:
    """Takes the first of several axes for the batch, as Triton does for a model that batches."""
    data = tensor.data
    if data.dtype.kind not in "fiu":
        raise InvalidArgumentError(f"{PARAMETER} needs numbers, not {dtype_name(data)}")
    batch = data.shape[:1] if data.ndim > 1 else ()
    classes = math.prod(data.shape[len(batch) :])
    rows, count = data.reshape(math.prod(batch), classes), min(count, classes)
    if (strings := len(rows) * count) > limits.max_strings:
        raise limits.refusal("max_strings", f"the reply would hold {strings} strings")
    texts = []
    if strings:
        # top_k refuses the integers that float32 would round, but ranks any float64.
        ranked = rows if data.dtype.kind == "f" else rows.astype(np.float64)
        plan = BY_ANY_NAME["top_k"].plan({"X": trusted_tensor(ranked)}, {"k": count}, limits)
        best = plan.run_here()["Indices"].data
        scores = np.take_along_axis(rows, best, 1)
        form = "f" if data.dtype.kind == "f" else "d"
        for score, index in zip(scores.ravel().tolist(), best.ravel().tolist(), strict=True):
            label = f":{labels[index]}" if len(labels) == classes else ""
            texts.append(f"{score:{form}}:{index}{label}")
    array = np.array(texts, TEXT_DTYPES["string"]).reshape(*batch, count)
    return trusted_tensor(array, tensor.lod if batch else ())
