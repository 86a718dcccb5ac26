from lodserve_proto.v1 import target_pb2 as _target_pb2
from lodserve_proto.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunRequest(_message.Message):
    __slots__ = ("target", "inputs", "attrs", "outputs", "value_lists")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Attribute, _Mapping]] = ...) -> None: ...
    TARGET_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VALUE_LISTS_FIELD_NUMBER: _ClassVar[int]
    target: str
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    attrs: _containers.MessageMap[str, _tensor_pb2.Attribute]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    value_lists: bool
    def __init__(self, target: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., attrs: _Optional[_Mapping[str, _tensor_pb2.Attribute]] = ..., outputs: _Optional[_Iterable[str]] = ..., value_lists: bool = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("outputs", "timings", "version", "step_timings")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEP_TIMINGS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    timings: Timings
    version: str
    step_timings: _containers.RepeatedCompositeFieldContainer[StepTiming]
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., version: _Optional[str] = ..., step_timings: _Optional[_Iterable[_Union[StepTiming, _Mapping]]] = ...) -> None: ...

class RunStreamRequest(_message.Message):
    __slots__ = ("target", "inputs", "attrs", "outputs", "value_lists", "timeout_seconds", "latest", "wants_receipt", "skipped")
    class AttrsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Attribute
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Attribute, _Mapping]] = ...) -> None: ...
    TARGET_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    VALUE_LISTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    target: str
    inputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    attrs: _containers.MessageMap[str, _tensor_pb2.Attribute]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    value_lists: bool
    timeout_seconds: float
    latest: bool
    wants_receipt: bool
    skipped: int
    def __init__(self, target: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., attrs: _Optional[_Mapping[str, _tensor_pb2.Attribute]] = ..., outputs: _Optional[_Iterable[str]] = ..., value_lists: bool = ..., timeout_seconds: _Optional[float] = ..., latest: bool = ..., wants_receipt: bool = ..., skipped: _Optional[int] = ...) -> None: ...

class RunStreamResponse(_message.Message):
    __slots__ = ("outputs", "timings", "version", "step_timings", "error", "dropped", "receipt")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STEP_TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    timings: Timings
    version: str
    step_timings: _containers.RepeatedCompositeFieldContainer[StepTiming]
    error: FrameError
    dropped: bool
    receipt: bool
    def __init__(self, outputs: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., version: _Optional[str] = ..., step_timings: _Optional[_Iterable[_Union[StepTiming, _Mapping]]] = ..., error: _Optional[_Union[FrameError, _Mapping]] = ..., dropped: bool = ..., receipt: bool = ...) -> None: ...

class FrameError(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    reason: str
    message: str
    def __init__(self, code: _Optional[str] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("decode_seconds", "queue_seconds", "compute_seconds", "encode_seconds")
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ENCODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    decode_seconds: float
    queue_seconds: float
    compute_seconds: float
    encode_seconds: float
    def __init__(self, decode_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., encode_seconds: _Optional[float] = ...) -> None: ...

class StepTiming(_message.Message):
    __slots__ = ("step", "seconds")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    step: str
    seconds: float
    def __init__(self, step: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class ListTargetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTargetsResponse(_message.Message):
    __slots__ = ("targets",)
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    targets: _containers.RepeatedCompositeFieldContainer[_target_pb2.Target]
    def __init__(self, targets: _Optional[_Iterable[_Union[_target_pb2.Target, _Mapping]]] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("target",)
    TARGET_FIELD_NUMBER: _ClassVar[int]
    target: str
    def __init__(self, target: _Optional[str] = ...) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("target",)
    TARGET_FIELD_NUMBER: _ClassVar[int]
    target: _target_pb2.Target
    def __init__(self, target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusResponse(_message.Message):
    __slots__ = ("version", "isa", "uptime_seconds", "core_plan", "workers", "queue_depth", "in_flight", "targets", "duration_bounds_seconds", "pipelines", "session_states", "stream_states", "state_bytes", "resident_bytes", "memory_used_bytes", "memory_limit_bytes", "temperatures")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ISA_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CORE_PLAN_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    DURATION_BOUNDS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PIPELINES_FIELD_NUMBER: _ClassVar[int]
    SESSION_STATES_FIELD_NUMBER: _ClassVar[int]
    STREAM_STATES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURES_FIELD_NUMBER: _ClassVar[int]
    version: str
    isa: str
    uptime_seconds: float
    core_plan: CorePlan
    workers: _containers.RepeatedCompositeFieldContainer[Worker]
    queue_depth: int
    in_flight: int
    targets: _containers.RepeatedCompositeFieldContainer[TargetStats]
    duration_bounds_seconds: _containers.RepeatedScalarFieldContainer[float]
    pipelines: _containers.RepeatedCompositeFieldContainer[PipelineStatus]
    session_states: int
    stream_states: int
    state_bytes: int
    resident_bytes: int
    memory_used_bytes: int
    memory_limit_bytes: int
    temperatures: _containers.RepeatedCompositeFieldContainer[Temperature]
    def __init__(self, version: _Optional[str] = ..., isa: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., core_plan: _Optional[_Union[CorePlan, _Mapping]] = ..., workers: _Optional[_Iterable[_Union[Worker, _Mapping]]] = ..., queue_depth: _Optional[int] = ..., in_flight: _Optional[int] = ..., targets: _Optional[_Iterable[_Union[TargetStats, _Mapping]]] = ..., duration_bounds_seconds: _Optional[_Iterable[float]] = ..., pipelines: _Optional[_Iterable[_Union[PipelineStatus, _Mapping]]] = ..., session_states: _Optional[int] = ..., stream_states: _Optional[int] = ..., state_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., temperatures: _Optional[_Iterable[_Union[Temperature, _Mapping]]] = ...) -> None: ...

class Temperature(_message.Message):
    __slots__ = ("zone", "type", "celsius")
    ZONE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    CELSIUS_FIELD_NUMBER: _ClassVar[int]
    zone: str
    type: str
    celsius: float
    def __init__(self, zone: _Optional[str] = ..., type: _Optional[str] = ..., celsius: _Optional[float] = ...) -> None: ...

class PipelineStatus(_message.Message):
    __slots__ = ("name", "ready", "error", "loaded_at", "version", "warnings", "resident_bytes", "working_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LOADED_AT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKING_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    ready: bool
    error: str
    loaded_at: float
    version: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    resident_bytes: int
    working_bytes: int
    def __init__(self, name: _Optional[str] = ..., ready: bool = ..., error: _Optional[str] = ..., loaded_at: _Optional[float] = ..., version: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., resident_bytes: _Optional[int] = ..., working_bytes: _Optional[int] = ...) -> None: ...

class CorePlan(_message.Message):
    __slots__ = ("choice", "reason", "allowed_cpus", "quota_cpus")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_CPUS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_CPUS_FIELD_NUMBER: _ClassVar[int]
    choice: str
    reason: str
    allowed_cpus: _containers.RepeatedScalarFieldContainer[int]
    quota_cpus: float
    def __init__(self, choice: _Optional[str] = ..., reason: _Optional[str] = ..., allowed_cpus: _Optional[_Iterable[int]] = ..., quota_cpus: _Optional[float] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("name", "cpu", "core_class", "pinned", "pin_error", "affinity", "jobs", "busy_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    CORE_CLASS_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    PIN_ERROR_FIELD_NUMBER: _ClassVar[int]
    AFFINITY_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    cpu: int
    core_class: int
    pinned: bool
    pin_error: str
    affinity: _containers.RepeatedScalarFieldContainer[int]
    jobs: int
    busy_seconds: float
    def __init__(self, name: _Optional[str] = ..., cpu: _Optional[int] = ..., core_class: _Optional[int] = ..., pinned: bool = ..., pin_error: _Optional[str] = ..., affinity: _Optional[_Iterable[int]] = ..., jobs: _Optional[int] = ..., busy_seconds: _Optional[float] = ...) -> None: ...

class TargetStats(_message.Message):
    __slots__ = ("target", "requests", "duration_counts", "duration_sum_seconds")
    class RequestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TARGET_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DURATION_COUNTS_FIELD_NUMBER: _ClassVar[int]
    DURATION_SUM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    target: str
    requests: _containers.ScalarMap[str, int]
    duration_counts: _containers.RepeatedScalarFieldContainer[int]
    duration_sum_seconds: float
    def __init__(self, target: _Optional[str] = ..., requests: _Optional[_Mapping[str, int]] = ..., duration_counts: _Optional[_Iterable[int]] = ..., duration_sum_seconds: _Optional[float] = ...) -> None: ...
