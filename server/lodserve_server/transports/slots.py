"""Fits what a person typed or uploaded to an input, for the command line and for HTTP."""

from lodserve_proto.codec import DTYPE_CODES
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.v1.target_pb2 import SlotSpec
from lodserve_server.json_tensors import nested_strings


def is_for(dtype: str, slot: SlotSpec) -> bool:
    """Whether the slot is meant for `dtype`.

    A slot that also takes floats is not, since a bare word is more likely a number there.
    """
    return DTYPE_CODES[dtype] in slot.dtypes and DTYPE_CODES["float32"] not in slot.dtypes


def as_one(tensors: list[Tensor], slot: SlotSpec) -> Tensor:
    """Makes one tensor of the values given for a slot.

    Repeated texts and files become a batch. Nested lists of strings become a LoD if the slot needs
    one.
    """
    tensor = tensors[0]
    if all(each.data.dtype == object and each.data.ndim == 0 for each in tensors):
        if len(tensors) > 1 or slot.min_rank > 0:
            tensor = Tensor([each.data.item() for each in tensors])
    elif len(tensors) > 1:
        raise InvalidArgumentError(f"input {slot.name} is given twice")
    if tensor.lod or not (is_for("string", slot) or is_for("bytes", slot)):
        return tensor
    may_be_text = tensor.data.dtype == object or not tensor.data.size
    if may_be_text and tensor.data.ndim > slot.max_rank == 1:
        nested = nested_strings(tensor.data.tolist())
        return tensor if nested is None else nested
    if tensor.data.ndim == slot.min_lod_levels == 1:
        return Tensor(tensor.data, [[0, len(tensor.data)]])
    return tensor
