from lodserve_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Target(_message.Message):
    __slots__ = ("name", "kind", "doc", "inputs", "outputs", "attrs", "lod_rule")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    LOD_RULE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    doc: str
    inputs: _containers.RepeatedCompositeFieldContainer[SlotSpec]
    outputs: _containers.RepeatedCompositeFieldContainer[SlotSpec]
    attrs: _containers.RepeatedCompositeFieldContainer[AttributeSpec]
    lod_rule: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., doc: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[SlotSpec, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[SlotSpec, _Mapping]]] = ..., attrs: _Optional[_Iterable[_Union[AttributeSpec, _Mapping]]] = ..., lod_rule: _Optional[str] = ...) -> None: ...

class SlotSpec(_message.Message):
    __slots__ = ("name", "doc", "dtypes", "min_rank", "max_rank", "min_lod_levels", "max_lod_levels", "optional", "is_list", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    MIN_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MIN_LOD_LEVELS_FIELD_NUMBER: _ClassVar[int]
    MAX_LOD_LEVELS_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    IS_LIST_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    doc: str
    dtypes: _containers.RepeatedScalarFieldContainer[_tensor_pb2.DataType]
    min_rank: int
    max_rank: int
    min_lod_levels: int
    max_lod_levels: int
    optional: bool
    is_list: bool
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., dtypes: _Optional[_Iterable[_Union[_tensor_pb2.DataType, str]]] = ..., min_rank: _Optional[int] = ..., max_rank: _Optional[int] = ..., min_lod_levels: _Optional[int] = ..., max_lod_levels: _Optional[int] = ..., optional: bool = ..., is_list: bool = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class AttributeSpec(_message.Message):
    __slots__ = ("name", "doc", "type", "is_list", "required", "default_value", "minimum", "maximum", "choices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    IS_LIST_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    MINIMUM_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    doc: str
    type: str
    is_list: bool
    required: bool
    default_value: _tensor_pb2.Attribute
    minimum: float
    maximum: float
    choices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attribute]
    def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., type: _Optional[str] = ..., is_list: bool = ..., required: bool = ..., default_value: _Optional[_Union[_tensor_pb2.Attribute, _Mapping]] = ..., minimum: _Optional[float] = ..., maximum: _Optional[float] = ..., choices: _Optional[_Iterable[_Union[_tensor_pb2.Attribute, _Mapping]]] = ...) -> None: ...
