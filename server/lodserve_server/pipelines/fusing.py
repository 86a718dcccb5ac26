"""Decodes a recogniser's scores one line at a time, since a page's worth would take a gigabyte."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from time import perf_counter

from lodserve_kernels.signature import Slot
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_server.pipelines.joining import concatenate
from lodserve_server.pipelines.parts import map_parts
from lodserve_server.pipelines.sequence_feeder import SequenceFeeder
from lodserve_server.pipelines.step import Run, Step, single
from lodserve_server.pipelines.steps.model import ModelStep
from lodserve_server.pipelines.steps.operator import OperatorStep


def fused_steps(steps: Mapping[str, Step], results: Collection[str]) -> dict[str, Step]:
    """Stand-ins for each model that runs its sequences alone, and for the CTC step after it."""
    used = list(results)
    for step in steps.values():
        for read in step.reads.values():
            used += read if isinstance(read, list) else [read]
    fused: dict[str, Step] = {}
    for (name, model), (next_name, decoder) in pairwise(steps.items()):
        if (
            isinstance(model, ModelStep)
            and isinstance(model.feeder, SequenceFeeder)
            and model.feeder.max_batch == len(model.reads) == len(model.outputs) == 1
            and isinstance(decoder, OperatorStep)
            and decoder.operator.signature.name == "ctc_greedy_decode"
            and decoder.reads == {"X": (key := f"{name}.{model.outputs[0].name}")}
            and used.count(key) == 1
        ):
            fused[name] = _DecodingModel(name, model, next_name, decoder)
            fused[next_name] = _Decoded(name, decoder.outputs)
    return fused


class _DecodingModel:
    def __init__(self, name: str, model: ModelStep, decoder_name: str, decoder: Step) -> None:
        self.reads, self.outputs = model.reads, decoder.outputs
        self._model, self._decoder = model, decoder
        self._name, self._decoder_name = name, decoder_name

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        (port,) = inputs
        whole = single(inputs, port)
        if not whole.lod or len(whole.lod[-1]) <= 2:
            return self._decode(whole, run)
        lines = whole.sequences()
        lengths = [len(line) for line in lines]

        def read_line(index: int, own: Run) -> dict[str, Tensor]:
            held = own.memory.held
            part = self._decode(trusted_tensor(lines[index], (offsets_of([lengths[index]]),)), own)
            size = sum(tensor.data.nbytes for tensor in part.values())
            own.memory.resize(held + 2 * size, "keeping the decoded lines")
            return part

        parts = map_parts(read_line, lengths, run, spread=self._model.feeder.model.spreads(lengths))
        joined = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
        return {n: trusted_tensor(t.data, (*whole.lod[:-1], *t.lod)) for n, t in joined.items()}

    def _decode(self, tensor: Tensor, run: Run) -> dict[str, Tensor]:
        (scores,) = self._model.run(dict.fromkeys(self.reads, tensor), run).values()
        started = perf_counter()
        outputs = dict(self._decoder.run({"X": scores}, run))
        # The pipeline counts all of this step's time for the model, so the decoder's is moved.
        seconds = (perf_counter() - started) / (
            self._model.feeder.model.cores if run.is_part else 1
        )
        for name, change in ((self._name, -seconds), (self._decoder_name, seconds)):
            run.step_seconds[name] = run.step_seconds.get(name, 0) + change
        return {name: single(outputs, name) for name in outputs}


class _Decoded:
    """Gives what the model's stand-in has decoded, under the decoder's name."""

    def __init__(self, model_name: str, outputs: list[Slot]) -> None:
        self.reads = {slot.name: f"{model_name}.{slot.name}" for slot in outputs}
        self.outputs = outputs

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        return inputs
