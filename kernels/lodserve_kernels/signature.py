"""What a target takes and gives, and the check of a request against that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lodserve_proto.attributes import Attribute, Scalar
from lodserve_proto.dtypes import NUMPY_DTYPES, TEXT_DTYPES, Array, changed_by, convert, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_proto.wording import shown, unknown_name

ANY_RANK = (0, 8)
ANY_DEPTH = (0, 8)

_TYPE_NAMES: dict[type, str] = {bool: "bool", int: "int", float: "float", str: "string"}


@dataclass(frozen=True, slots=True)
class Slot:
    """An input or an output.

    A dtype that is not among `dtypes` is converted to the first one of its kind. `rank` and
    `lod_levels` are the least and the most allowed. Planning may read an input's values only if it
    `steers_plan`: as `steers` says, or else if it holds indices. An `unrounded` input stays as it
    is if the conversion would round a value, since that could change its operator's answer.
    """

    name: str
    doc: str
    dtypes: tuple[str, ...] = ("float32",)
    rank: tuple[int, int] = ANY_RANK
    lod_levels: tuple[int, int] = ANY_DEPTH
    optional: bool = False
    is_list: bool = False
    steers: bool | None = None
    shape: tuple[int, ...] | None = None  # -1 for any size.
    usual_levels: int = 0  # Of a slot whose depth varies, metadata lists at least so many.
    unrounded: bool = False

    @property
    def steers_plan(self) -> bool:
        return set(self.dtypes) <= {"int32", "int64"} if self.steers is None else self.steers

    def check(self, given: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
        if isinstance(given, Tensor):
            checked = self._check_tensor(given)
            return [checked] if self.is_list else checked
        if self.is_list:
            return [self._check_tensor(tensor) for tensor in given]
        if len(given) == 1:
            return self._check_tensor(given[0])
        raise InvalidArgumentError(
            f"{self.name} takes one tensor, but got a list of {len(given)}; "
            "join them with np.stack or Tensor.from_sequences"
        )

    def as_output(self, tensor: Tensor) -> Tensor:
        """Gives an empty result the declared text dtype, which no element of it can show."""
        if tensor.data.size or len(self.dtypes) > 1 or self.dtypes[0] not in TEXT_DTYPES:
            return tensor
        return trusted_tensor(np.empty(tensor.data.shape, TEXT_DTYPES[self.dtypes[0]]), tensor.lod)

    def conversion_of(self, data: Array) -> str | None:
        """What numbers of a dtype that is not among `dtypes` would become."""
        numeric = [name for name in self.dtypes if name in NUMPY_DTYPES]
        is_float = data.dtype.kind == "f"
        alike = [name for name in numeric if (NUMPY_DTYPES[name].kind == "f") == is_float]
        return next(iter(alike or numeric), None)

    def _check_tensor(self, tensor: Tensor) -> Tensor:
        data, lod = tensor.data, tensor.lod
        if not self.rank[0] <= data.ndim <= self.rank[1]:
            raise InvalidArgumentError(
                f"{self.name} has rank {data.ndim} (shape {list(data.shape)}), "
                f"but must have rank {_span(self.rank)}"
            )
        if self.shape and any(
            w not in (-1, n) for w, n in zip(self.shape, data.shape, strict=True)
        ):
            raise InvalidArgumentError(
                f"{self.name} has shape {list(data.shape)}, but must have {list(self.shape)}"
            )
        if not self.lod_levels[0] <= len(lod) <= self.lod_levels[1]:
            raise InvalidArgumentError(self._lod_problem(len(lod)))
        # The array's owner may have reshaped it in place since the LoD was checked.
        if lod and data.shape[:1] != (lod[-1].item(-1),):
            raise InvalidArgumentError(f"the LoD of {self.name} no longer fits its rows")
        dtype = dtype_name(data)
        return tensor if dtype in self.dtypes else self._convert(tensor, dtype)

    def _lod_problem(self, levels: int) -> str:
        if levels == 0:
            return f"{self.name} has no LoD, but needs offsets such as lod=[[0, 3, 5]]"
        return f"{self.name} has {levels} LoD levels, but must have {_span(self.lod_levels)}"

    def _convert(self, tensor: Tensor, dtype: str) -> Tensor:
        data = tensor.data
        wanted = self.conversion_of(data)
        text = next((name for name in self.dtypes if name in TEXT_DTYPES), None)
        if text and data.size == 0 and (not wanted or dtype in TEXT_DTYPES):
            return trusted_tensor(np.empty(data.shape, TEXT_DTYPES[text]), tensor.lod)
        if not wanted or dtype not in NUMPY_DTYPES:
            is_for_files = dtype == "string" and self.dtypes == ("bytes", "uint8")
            hint = "; send a file's bytes, not its path or base64 text" if is_for_files else ""
            raise InvalidArgumentError(
                f"{self.name} has dtype {dtype}, but must be {' or '.join(self.dtypes)}{hint}"
            )
        try:
            converted = convert(data, wanted)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self.name} {error}") from None
        if self.unrounded and data.size and changed_by(data, converted).any():
            return tensor
        return trusted_tensor(converted, tensor.lod)


@dataclass(frozen=True, slots=True)
class Attr:
    """A typed attribute. Without a default it is required, unless `optional`.

    `minimum`, `maximum` and `choices` apply to each item of a list.
    """

    name: str
    kind: type[Scalar]
    doc: str
    default: Attribute | None = None
    is_list: bool = False
    optional: bool = False
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[Scalar, ...] = ()

    @property
    def required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def value_if_absent(self) -> Attribute | None:
        """The default, in the form that `check` gives."""
        return self.default

    @property
    def type_name(self) -> str:
        return _TYPE_NAMES[self.kind] + (" list" if self.is_list else "")

    def check(self, value: Attribute) -> Attribute:
        if not self.is_list:
            return self._check_item(value, None, value)
        if not isinstance(value, list):
            raise self._mistyped(value)
        return [self._check_item(item, index, value) for index, item in enumerate(value)]

    def _check_item(self, item: Any, index: int | None, whole: Attribute) -> Scalar:
        kind = type(item)
        if kind is not self.kind:
            if (kind, self.kind) != (int, float):
                raise self._mistyped(whole)
            item = float(item)
        if kind is float and math.isnan(item):
            rule = "be a number"
        elif self.minimum is not None and item < self.minimum:
            rule = f"be at least {self.minimum}"
        elif self.maximum is not None and item > self.maximum:
            rule = f"be at most {self.maximum}"
        elif self.choices and item not in self.choices:
            rule = f"be one of {', '.join(map(repr, self.choices))}"
        else:
            checked: Scalar = item
            return checked
        label = self.name if index is None else f"{self.name}[{index}]"
        raise InvalidArgumentError(f"{label} = {shown(item)}, but must {rule}")

    def _mistyped(self, value: Attribute) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"attribute {self.name} = {shown(value)}, but must be of type {self.type_name}"
        )


@dataclass(frozen=True)
class Example:
    """A small call that works, for the documentation and the self-test."""

    inputs: Mapping[str, Any]
    attrs: Mapping[str, Attribute] = field(default_factory=dict)


class Signature:
    """The declaration of an operator or a pipeline."""

    def __init__(
        self,
        name: str,
        doc: str,
        *,
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        attrs: Sequence[Attr] = (),
        lod: str = "",
        example: Example | None = None,
    ) -> None:
        self.name = name
        self.doc = doc
        self.inputs = {slot.name: slot for slot in inputs}
        self.outputs = {slot.name: slot for slot in outputs}
        self.attrs = {attr.name: attr for attr in attrs}
        self.lod = lod
        self.example = example
        self.required = [slot.name for slot in inputs if not slot.optional]
        self.required += [attr.name for attr in attrs if attr.required]
        self._defaults = dict.fromkeys(self.inputs) | {a.name: a.value_if_absent for a in attrs}

    def check(self, inputs: Tensors, attrs: Mapping[str, Attribute]) -> dict[str, Any]:
        """Every input and attribute by name, converted, with defaults or None for the absent."""
        return self.with_inputs(self.check_attrs(attrs), inputs)

    def check_attrs(self, attrs: Mapping[str, Attribute]) -> dict[str, Any]:
        """The first half of `check`, which calls with equal attributes can share."""
        arguments: dict[str, Any] = self._defaults.copy()
        for name, value in attrs.items():
            attr = self.attrs.get(name)
            if attr is None:
                raise InvalidArgumentError(unknown_name("attribute", name, self.attrs))
            arguments[name] = attr.check(value)
        return arguments

    def with_inputs(self, checked_attrs: dict[str, Any], inputs: Tensors) -> dict[str, Any]:
        """The second half of `check`. It leaves `checked_attrs` unchanged."""
        arguments = checked_attrs.copy()
        for name, tensor in inputs.items():
            slot = self.inputs.get(name)
            if slot is None:
                raise InvalidArgumentError(unknown_name("input", name, self.inputs))
            arguments[name] = slot.check(tensor)
        for name in self.required:
            if arguments[name] is None:
                raise InvalidArgumentError(self._missing(arguments))
        return arguments

    def check_outputs(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.outputs:
                raise InvalidArgumentError(unknown_name("output", name, self.outputs))

    def _missing(self, arguments: Mapping[str, object]) -> str:
        missing = [
            f"input {name}"
            if name in self.inputs
            else f"attribute {name} ({self.attrs[name].type_name})"
            for name in self.required
            if arguments[name] is None
        ]
        return f"missing {', '.join(missing)}"


def _span(bounds: tuple[int, int]) -> str:
    least, most = bounds
    return str(least) if least == most else f"{least} to {most}"
