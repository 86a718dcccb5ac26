"""A step that gives a fixed tensor, or an attribute's value as a tensor."""

from typing import Any

import numpy as np

from lodserve_kernels.signature import ANY_RANK, Slot
from lodserve_proto.dtypes import NUMERIC, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.pipelines.scope import Scope, StepAttrs
from lodserve_server.pipelines.step import Run
from lodserve_server.pipelines.table import Table, inside

_TYPES = (*NUMERIC, "string")


class ConstantStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(["constant", "type", "shape", "for_each"])
        self.reads = {k: scope.key(v, k) for k, v in table.values.items() if k == "for_each"}
        self._limits = scope.resources.limits
        self._shape = table.find("shape", list)
        if self._shape and not all(type(size) is int and size >= 0 for size in self._shape):
            raise InvalidArgumentError(f"shape = {shown(self._shape)}, but must hold sizes")
        if self._shape and len(self._shape) > ANY_RANK[1]:
            raise InvalidArgumentError(f"shape may have at most {ANY_RANK[1]} dimensions")
        value, self._attr = table.values["constant"], None
        if isinstance(value, str) and value.startswith("$"):
            self._attr = StepAttrs({"constant": value}, scope).variable["constant"]
            value = scope.attrs[self._attr].value_if_absent
        with inside("constant"):
            own_type = dtype_name(Tensor(value).data).replace("float64", "float32")
        if (dtype := table.get("type", own_type)) not in _TYPES:
            raise InvalidArgumentError(unknown_name("type", dtype, _TYPES))
        self._slot = Slot("constant", "", (dtype,))
        self._data = self._array(value)
        self.outputs = [Slot("Out", "", (dtype,))]

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        data = self._array(run.arguments[self._attr]) if self._attr else self._data
        lod = None
        if isinstance(items := inputs.get("for_each"), list):
            data = np.broadcast_to(data, (len(items), *data.shape))
        elif items is not None:
            data, lod = np.broadcast_to(data, items.data.shape[:1] + data.shape), items.lod
        if data.nbytes > self._limits.max_output_size:
            raise TooLargeError(f"the constant would pass {self._limits.output_limit()}")
        run.memory.take(data.nbytes, "the constant")
        return {"Out": Tensor(data.copy(), lod)}

    def _array(self, value: Any) -> Array:
        tensor = self._slot.check(Tensor(value))
        assert isinstance(tensor, Tensor)
        if self._shape is None:
            return tensor.data
        try:
            return np.broadcast_to(tensor.data, self._shape)
        except ValueError:
            raise InvalidArgumentError(
                f"a constant of shape {list(tensor.data.shape)} cannot fill shape = {self._shape}"
            ) from None
