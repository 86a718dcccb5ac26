"""A target's declaration as a protobuf message."""

from lodserve_kernels.signature import Attr, Signature, Slot
from lodserve_proto.codec import DTYPE_CODES, encode_attribute
from lodserve_proto.v1 import target_pb2


def describe(kind: str, signature: Signature) -> target_pb2.Target:
    return target_pb2.Target(
        name=signature.name,
        kind=kind,
        doc=signature.doc,
        inputs=map(_slot, signature.inputs.values()),
        outputs=map(_slot, signature.outputs.values()),
        attrs=map(_attr, signature.attrs.values()),
        lod_rule=signature.lod,
    )


def _slot(slot: Slot) -> target_pb2.SlotSpec:
    return target_pb2.SlotSpec(
        name=slot.name,
        doc=slot.doc,
        dtypes=[DTYPE_CODES[dtype] for dtype in slot.dtypes],
        min_rank=slot.rank[0],
        max_rank=slot.rank[1],
        min_lod_levels=slot.lod_levels[0],
        max_lod_levels=slot.lod_levels[1],
        optional=slot.optional,
        is_list=slot.is_list,
        shape=slot.shape,
    )


def _attr(attr: Attr) -> target_pb2.AttributeSpec:
    return target_pb2.AttributeSpec(
        name=attr.name,
        doc=attr.doc,
        type=attr.type_name.removesuffix(" list"),
        is_list=attr.is_list,
        required=attr.required,
        default_value=None if attr.default is None else encode_attribute(attr.default),
        minimum=attr.minimum,
        maximum=attr.maximum,
        choices=map(encode_attribute, attr.choices),
    )
