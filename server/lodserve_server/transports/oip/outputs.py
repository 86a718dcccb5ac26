"""The outputs that an inference request asks for, and the flat tensors that answer it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lodserve_kernels.limits import Limits
from lodserve_kernels.plan import Output
from lodserve_proto import payload
from lodserve_proto.dtypes import TEXT, Array
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_server.calls.catalog import Target
from lodserve_server.calls.regions import RegionAccess, Span
from lodserve_server.transports.counting import screen_reply
from lodserve_server.transports.oip import classification
from lodserve_server.transports.oip.conventions import Parameters, Part, level_name, part_named
from lodserve_server.transports.oip.shared_memory import span_of


class FlatOutput(NamedTuple):
    """An output or a LoD level, as a reply lists it."""

    name: str
    owner: str  # The output's name, which for a LoD level differs from `name`.
    spec: Output
    data: Array | None  # None while the output is still to be computed.

    def raw(self) -> bytes | tuple[str, Output]:
        """The piece of a reply's `Layout`. An output's numbers get a gap, to be filled in place."""
        if self.data is not None and self.spec.dtype in TEXT:
            return payload.pack_text(self.data)
        if self.data is not None and self.name != self.owner:
            return self.data.tobytes()
        return self.name, self.spec


class RequestedOutputs:
    def __init__(
        self,
        requested: Iterable[tuple[str, Parameters]],
        target: Target,
        limits: Limits,
        shared: RegionAccess,
    ) -> None:
        self._target, self._limits, self._shared = target, limits, shared
        self._parts: dict[str, Part] = {}
        self._class_counts: dict[str, int] = {}
        self.spans: dict[str, Span] = {}
        for name, parameters in requested:
            self._parts[name] = part_named(name, target.signature.outputs, "output")
            try:
                self._read_parameters(name, parameters)
            except InvalidArgumentError as error:
                raise error.within(name) from None

    def slots(self) -> list[str]:
        return [part.slot.name for part in self._parts.values()]

    def planned(self, outputs: Mapping[str, Output]) -> list[FlatOutput] | None:
        """The reply's tensors before the work is done. None if they need the results first."""
        if self._class_counts:
            return None
        screen_reply(outputs, self._limits)
        return None if self.spans else self._flatten(outputs, {})

    def computed(self, outputs: Mapping[str, Tensor]) -> list[FlatOutput]:
        """The reply's tensors. Those in `spans` have been written to shared memory."""
        outputs = {name: self._classified(name, tensor) for name, tensor in outputs.items()}
        specs = {name: Output.of(tensor) for name, tensor in outputs.items()}
        screen_reply(specs, self._limits)
        flat = self._flatten(specs, {name: tensor.data for name, tensor in outputs.items()})
        for name, _, spec, data in flat:
            if name in self.spans and data is not None:
                raw = (
                    payload.pack_text(data) if spec.dtype in TEXT else data.ravel().view("u1").data
                )
                try:
                    self._shared.write(self.spans[name], raw)
                except InvalidArgumentError as error:
                    raise error.within(name) from None
        return flat

    def _read_parameters(self, name: str, parameters: Parameters) -> None:
        """Other parameters than these are only hints, and change no answer."""
        if count := classification.count_of(parameters):
            if name not in self._target.signature.outputs:
                raise InvalidArgumentError(f"{classification.PARAMETER} is not for a LoD level")
            self._class_counts[name] = count
        if span := span_of(parameters):
            self._shared.check(span)
            self.spans[name] = span

    def _classified(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._class_counts:
            return tensor
        labels = self._target.class_names.get(name, ())
        try:
            return classification.classified(tensor, self._class_counts[name], labels, self._limits)
        except InvalidArgumentError as error:
            raise error.within(name) from None

    def _flatten(self, specs: Mapping[str, Output], data: Mapping[str, Array]) -> list[FlatOutput]:
        for name, part in self._parts.items():
            if part.level is not None and part.level >= len(specs[part.slot.name].lod):
                raise InvalidArgumentError(f"this call does not give the output {name}")
        flat = []
        for name, spec in specs.items():
            flat.append(FlatOutput(name, name, spec, data.get(name)))
            for depth, level in enumerate(spec.lod):
                flat.append(
                    FlatOutput(level_name(name, depth), name, Output(level.shape, "int64"), level)
                )
        return flat
