"""Keeps an operator's plans for later calls that differ only in their data.

A camera gives the same shapes and attributes with every frame, and planning them again takes
longer than a small kernel does. A key holds all that planning may read: the limits, the
attributes, each input's shape, dtype and LoD, and the values of the inputs that steer the plan.
A call with new shapes, as ragged batches always have, still reuses the check of its attributes.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from lodserve_kernels import compiled
from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Plan
from lodserve_kernels.signature import Signature
from lodserve_kernels.template import Template
from lodserve_proto.attributes import Attribute, as_attributes
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, Tensors, as_tensors, trusted_tensor

# These bounds apply to each operator.
MAX_PLANS = 128
MAX_BYTES = 256 * 1024
MAX_PLAN_BYTES = 32 * 1024
_MAX_ATTR_SETS = 8
_MAX_ATTR_BYTES = 1024

_Key = tuple[object, ...]
_Planner = Callable[[Tensors, dict[str, Any], Limits], Plan]


class PlanCache:
    """A plan is kept when its key comes a second time, and the oldest plan makes room for it.

    Calls that never repeat therefore pay only for their key, and evict nothing. Any thread may
    use the cache.
    """

    def __init__(self, signature: Signature, plan_inputs: _Planner) -> None:
        self._check_attrs = signature.check_attrs
        self._slots = signature.inputs
        self._steering = {name for name, slot in self._slots.items() if slot.steers_plan}
        self._plan_inputs = plan_inputs
        self._checked_attrs: dict[bytes, dict[str, Any]] = {}
        self._templates: dict[_Key | None, Template] = {}
        self._sizes: dict[_Key, int] = {}
        self._writing = threading.Lock()
        # Misses are counted by the key's hash. A race or a collision only moves the learning.
        self._misses: dict[int, int] = {}

    def plan(self, inputs: Tensors, attrs: dict[str, Attribute], limits: Limits) -> Plan:
        arrays: list[Array] = []
        packed = compiled.pack_attrs(attrs)
        key = compiled.call_key(inputs, limits.fingerprint, packed, self._steering, arrays)
        if template := self._templates.get(key):
            return template.bind(arrays)
        checked = self._checked_attrs.get(packed) or self._learn_attrs(attrs, packed)
        if key and self._count_miss(hash(key)) == 2 and self._is_passed_as_given(inputs):
            return self._learn(inputs, checked, packed, limits)
        return self._plan_inputs(inputs, checked, limits)

    def run(
        self, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None, limits: Limits
    ) -> dict[str, Tensor]:
        """Plans and runs a caller's own arguments, converting them only if no kept plan matches."""
        arrays: list[Array] = []
        packed = compiled.pack_attrs(attrs)
        key = compiled.call_key(inputs, limits.fingerprint, packed, self._steering, arrays)
        if template := self._templates.get(key):
            return template.run(arrays)
        checked = self._checked_attrs.get(packed)
        if key is None or checked is None or (digest := hash(key)) in self._misses:
            return self.plan(as_tensors(inputs), as_attributes(attrs), limits).run_here()
        # There is no plan to find or to keep, so the call need not make its key a second time.
        if key:
            self._count_miss(digest)
        return self._plan_inputs(as_tensors(inputs), checked, limits).run_here()

    def _count_miss(self, digest: int) -> int:
        misses = self._misses.get(digest, 0) + 1
        if misses == 1 and len(self._misses) >= MAX_PLANS:
            self._misses.clear()
        self._misses[digest] = misses
        return misses

    def _learn_attrs(self, attrs: dict[str, Attribute], packed: bytes) -> dict[str, Any]:
        checked = self._check_attrs(attrs)
        if 0 < len(packed) <= _MAX_ATTR_BYTES:
            if len(self._checked_attrs) >= _MAX_ATTR_SETS:
                self._checked_attrs.clear()
            self._checked_attrs[packed] = checked
        return checked

    def _is_passed_as_given(self, inputs: Tensors) -> bool:
        """False for text and for converted data, of which a plan holds a copy and not the input."""
        for name, given in inputs.items():
            slot = self._slots.get(name)
            for tensor in given if isinstance(given, list) else (given,):
                if slot is None or tensor.data.dtype.hasobject:
                    return False
                if name not in self._steering and dtype_name(tensor.data) not in slot.dtypes:
                    return False
        return True

    def _learn(
        self, inputs: Tensors, checked: dict[str, Any], packed: bytes, limits: Limits
    ) -> Plan:
        inputs = {
            name: [self._isolate(name, tensor) for tensor in given]
            if isinstance(given, list)
            else self._isolate(name, given)
            for name, given in inputs.items()
        }
        plan = self._plan_inputs(inputs, checked, limits)
        arrays: list[Array] = []
        key = compiled.call_key(inputs, limits.fingerprint, packed, self._steering, arrays)
        # Only the inputs that do not steer are views now, and only they differ in later calls.
        views = {number: array for number, array in enumerate(arrays) if array.base is not None}
        template = Template.of(plan, views)
        if not key or template is None:
            return plan
        self._keep(key, template)
        return template.bind(arrays)

    def _isolate(self, name: str, tensor: Tensor) -> Tensor:
        """Copies what the key holds, and gives the other data a view of its own.

        The copies belong to no request, and cannot change between the plan and its key as shared
        memory can. The views tell two slots apart when the caller gave both the same array.
        """
        data = tensor.data.copy() if name in self._steering else tensor.data.view()
        return trusted_tensor(data, _copy_of(tensor.lod))

    def _keep(self, key: _Key, template: Template) -> None:
        plan = template.plan
        lods = [output.lod for output in plan.outputs.values()]
        size = _size_of((key, plan.args, lods, template.list_gaps))
        # Waiting is not worth it, and a process that a step has forked could wait for ever.
        if size > MAX_PLAN_BYTES or not self._writing.acquire(blocking=False):
            return
        try:
            self._templates[key], self._sizes[key] = template, size
            while len(self._sizes) > MAX_PLANS or sum(self._sizes.values()) > MAX_BYTES:
                oldest = next(iter(self._sizes))
                del self._templates[oldest], self._sizes[oldest]
            self._misses.pop(hash(key), None)
        finally:
            self._writing.release()


def _copy_of(lod: Lod) -> Lod:
    copies = tuple(level.copy() for level in lod)
    for level in copies:
        level.setflags(write=False)
    return copies


def _size_of(value: object) -> int:
    items = sum(map(_size_of, value)) if isinstance(value, (list, tuple)) else 0
    return sys.getsizeof(value) + items
