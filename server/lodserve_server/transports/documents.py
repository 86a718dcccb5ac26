"""A target's declaration and the status as plain values, for the command line and for HTTP."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from lodserve_proto.codec import DTYPE_NAMES, decode_attribute
from lodserve_proto.v1 import tensor_pb2
from lodserve_proto.v1.inference_pb2 import StatusResponse

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


def as_plain(value: Any) -> Any:
    """A message as dicts and lists. Unlike in protobuf's own JSON, integers stay numbers."""
    if isinstance(value, tensor_pb2.Attribute):
        return decode_attribute(value)
    if isinstance(value, Message):
        return {field.name: _plain_field(value, field) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: as_plain(item) for key, item in sorted(value.items())}
    return [as_plain(item) for item in value]


def status_document(status: StatusResponse) -> Any:
    document = as_plain(status)
    for target in document["targets"]:
        counts = target["duration_counts"]
        target["latency_seconds"] = percentiles(counts, status.duration_bounds_seconds)
    return document


def percentiles(counts: Sequence[int], bounds: Sequence[float]) -> dict[str, float | None]:
    """Estimates percentiles as Prometheus does: linear in a bucket, capped at the last bound."""
    return {name: _quantile(share, counts, bounds) for name, share in PERCENTILES.items()}


def _plain_field(message: Message, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.name == "dtypes":
        return [DTYPE_NAMES.get(code, str(code)) for code in getattr(message, field.name)]
    return as_plain(getattr(message, field.name))


def _quantile(share: float, counts: Sequence[int], bounds: Sequence[float]) -> float | None:
    rank = share * sum(counts)
    if not rank or not bounds:
        return None
    for count, lower, upper in zip(counts, [0.0, *bounds], bounds, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank -= count
    return bounds[-1]
