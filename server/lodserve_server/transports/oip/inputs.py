"""Decodes the tensors of an inference request, once a transport has taken them apart."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lodserve_kernels.signature import Signature
from lodserve_proto import payload
from lodserve_proto.dtypes import TEXT, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensors
from lodserve_server.calls.regions import RegionAccess
from lodserve_server.transports.counting import PackedItemCounter
from lodserve_server.transports.oip import classification, conventions
from lodserve_server.transports.oip.conventions import Parameters, Part
from lodserve_server.transports.oip.shared_memory import span_of


class Input(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    parameters: Parameters
    # Takes the part, the dtype, the shape, and the data from shared memory if there is any.
    read: Callable[[Part, str, tuple[int, ...], memoryview | None], Array]


def decode_inputs(
    inputs: Sequence[Input], signature: Signature, counter: PackedItemCounter, shared: RegionAccess
) -> Tensors:
    parts = conventions.input_parts([given.name for given in inputs], signature)
    arrays: dict[str, tuple[Part, Array]] = {}
    for given, (name, part) in zip(inputs, parts.items(), strict=True):
        try:
            arrays[name] = (part, _decode(given, part, counter, shared))
        except InvalidArgumentError as error:
            raise error.within(name) from None
    return conventions.join_inputs(arrays)


def _decode(given: Input, part: Part, counter: PackedItemCounter, shared: RegionAccess) -> Array:
    if classification.PARAMETER in given.parameters:
        raise InvalidArgumentError(f"{classification.PARAMETER} is a parameter of outputs")
    dtype = conventions.dtype_of(given.datatype, part.slot)
    shape = payload.checked_shape(given.shape)
    if part.level is not None:
        counter.add_offsets(math.prod(shape))
    span = span_of(given.parameters)
    array = given.read(part, dtype, shape, shared.read(span) if span else None)
    # MLServer's codecs, and clients of a Triton model that batches, send a list as one column.
    is_list = part.level is not None or (
        dtype in TEXT and (part.slot.rank[1] == 1 or conventions.takes_images(part.slot))
    )
    return array[:, 0] if is_list and shape[1:] == (1,) else array
