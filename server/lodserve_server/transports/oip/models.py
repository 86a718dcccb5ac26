"""A target's declaration and statistics as messages of the Open Inference Protocol."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lodserve_kernels._native import Histogram
from lodserve_kernels.signature import ANY_DEPTH, Attr, Slot
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.calls.catalog import Target
from lodserve_server.calls.stats import TargetStats
from lodserve_server.transports.oip.conventions import DATATYPES, VERSION, level_name


class _TensorSpec(NamedTuple):
    """An input or an output, as a model's metadata and configuration list it."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    optional: bool

    def as_metadata(self) -> dict[str, object]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}

    def as_config(self) -> dict[str, object]:
        data_type = "TYPE_" + self.datatype.replace("BYTES", "STRING")
        return {"name": self.name, "data_type": data_type, "dims": self.shape}


def metadata(target: Target) -> pb.ModelMetadataResponse:
    signature = target.signature
    return pb.ModelMetadataResponse(
        name=signature.name,
        versions=[VERSION],
        platform=f"lodserve_{target.kind}",
        inputs=[each.as_metadata() for each in _tensor_specs(signature.inputs, are_inputs=True)],
        outputs=[each.as_metadata() for each in _tensor_specs(signature.outputs, are_inputs=False)],
    )


def config(target: Target) -> pb.ModelConfig:
    signature = target.signature
    parameters = {name: _default(attr) for name, attr in signature.attrs.items()}
    if {"task", "names"} <= target.model_metadata.keys():
        # Ultralytics' Triton backend reads its export's metadata here, as a Python literal.
        text = repr(dict(target.model_metadata))
        parameters.setdefault("metadata", pb.ModelConfig.Parameter(string_value=text))
    return pb.ModelConfig(
        name=signature.name,
        platform=f"lodserve_{target.kind}",
        backend="lodserve",
        input=[
            each.as_config() | {"optional": each.optional}
            for each in _tensor_specs(signature.inputs, are_inputs=True)
        ],
        output=[each.as_config() for each in _tensor_specs(signature.outputs, are_inputs=False)],
        parameters=parameters,
    )


def statistics(stats: TargetStats) -> pb.ModelStatistics:
    successes = stats.requests["OK"]

    def total(histogram: Histogram) -> pb.ModelStatistics.Duration:
        return pb.ModelStatistics.Duration(count=successes, ns=round(histogram.sum * 1e9))

    return pb.ModelStatistics(
        name=stats.name,
        version=VERSION,
        inference_count=successes,
        execution_count=successes,
        inference_stats=pb.ModelStatistics.Stages(
            success=total(stats.duration),
            fail={"count": stats.requests.total() - successes},
            queue=total(stats.stages["queue"]),
            compute_input=total(stats.stages["decode"]),
            compute_infer=total(stats.stages["compute"]),
            compute_output=total(stats.stages["encode"]),
        ),
    )


def _tensor_specs(slots: Mapping[str, Slot], *, are_inputs: bool) -> Iterator[_TensorSpec]:
    """Yields a spec for each slot and for each LoD level that the slot declares.

    The protocol allows one dtype and one rank, so a spec has the slot's usual dtype and its lowest
    rank. Tools send and request every listed tensor, so a LoD that the target only passes through
    is not listed.
    """
    for slot in slots.values():
        dtype = "float32" if "float32" in slot.dtypes else slot.dtypes[0]
        shape = slot.shape or (-1,) * (slot.rank[0] or min(slot.rank[1], 1))
        yield _TensorSpec(slot.name, DATATYPES[dtype], shape, slot.optional)
        least, most = slot.lod_levels
        listed = most if are_inputs and most < ANY_DEPTH[1] else max(least, slot.usual_levels)
        for level in range(listed):
            optional = slot.optional or level >= least
            yield _TensorSpec(level_name(slot.name, level), "INT64", (-1,), optional)


def _default(attr: Attr) -> pb.ModelConfig.Parameter:
    """Returns the attribute's default, written as a client would send it in a string parameter."""
    value = "" if attr.default is None else attr.default
    text = value if isinstance(value, str) else json.dumps(value)
    return pb.ModelConfig.Parameter(string_value=text)
