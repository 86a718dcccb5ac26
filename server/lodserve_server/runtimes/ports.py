"""Checks what a model is given against its ports, for runtimes that do not do so themselves."""

from collections.abc import Iterable, Mapping, Sequence

from lodserve_proto.dtypes import Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.runtimes.model import ModelPort

_MOST_VALUES = (1 << 31) - 1  # The runtimes count values in int.


def check_names(shapes: Iterable[str], inputs: Sequence[str]) -> None:
    for name in shapes:
        if name not in inputs:
            raise InvalidArgumentError(f"shapes: {unknown_name('model input', name, inputs)}")


def fits(shape: Sequence[int], pattern: Sequence[int]) -> bool:
    pairs = zip(shape, pattern, strict=True)
    return len(shape) == len(pattern) and all(wanted in (size, -1) for size, wanted in pairs)


def check_feeds(ports: Sequence[ModelPort], feeds: Mapping[str, Array]) -> None:
    for port in ports:
        feed = feeds[port.name]
        if not fits(feed.shape, port.shape):
            problem = f"must be {list(port.shape)}"
        elif not 0 < feed.size <= _MOST_VALUES:
            problem = f"must have from 1 to {_MOST_VALUES} values"
        else:
            continue
        raise InvalidArgumentError(
            f"the model refuses this input: {port.name} is {list(feed.shape)}, but {problem}"
        )
