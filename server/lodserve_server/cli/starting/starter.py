"""The first pipeline.toml for a model: its inputs, the model's step, and a head's steps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lodserve_server.cli.starting.draft import Draft, Head, key, listed, quoted
from lodserve_server.cli.starting.images import ImageInput, Preparation, as_image
from lodserve_server.cli.starting.paddle_export import SIZE_INPUTS
from lodserve_server.pipelines.loading import is_input_name
from lodserve_server.runtimes.model import Model, ModelPort

# These sizes are tried in turn for a model's open dimensions. Many models fail unless such a
# dimension is large, or a multiple of their stride.
_FREE_SIZES = [1, 64, 256, 640]


@dataclass
class Starter:
    model: Model
    runtime: str
    keys: Mapping[str, str]  # Those of the model's step that say how to open it, as TOML.
    raw: bool
    head: Head | None
    preparation: Preparation
    feeds_sizes: bool  # Whether to make PaddleDetection's inputs that describe the image.

    def drafts(self) -> list[Draft]:
        """Returns the drafts to try, the likeliest first."""
        sizes = _FREE_SIZES
        # Another runtime's library may crash on an image that is smaller than a pooling's window.
        if self.runtime != "onnxruntime" and any(len(p.shape) >= 4 for p in self.model.inputs):
            sizes = sizes[1:]
        drafts = [self._draft(size, names) for size in sizes for names in self._sequences()]
        # A model whose first axis is time may need many rows.
        drafts += [self._draft(size, [], rows=size) for size in sizes]
        return list({draft.text(): draft for draft in drafts}.values())

    def _sequences(self) -> Iterator[list[str]]:
        yield []
        if any(len(port.shape) == 4 for port in self.model.inputs):
            yield [port.name for port in self._unread() if port.shape[1:2] == (-1,)]

    def _unread(self) -> list[ModelPort]:
        read = self.head.reads if self.head else ()
        return [port for port in self.model.outputs if port.name not in read]

    def _any_batch(self) -> bool:
        """The model step runs a larger batch row by row, if every port has such a row."""
        # An output of ncnn always has that row, but no shape while an input's size is open.
        outputs = [port for port in self.model.outputs if port.shape or self.runtime != "ncnn"]
        return all(port.shape[:1] == (1,) for port in (*self.model.inputs, *outputs))

    def _image(self, port: ModelPort) -> ImageInput | None:
        return None if self.raw else as_image(port, self.model.inputs)

    def _draft(self, free_size: int, sequences: list[str], rows: int = 1) -> Draft:
        inputs = self.model.inputs
        # An input keeps its name, so a step cannot have that name, nor its part before a dot.
        draft = Draft({port.name.partition(".")[0] for port in inputs if not self._image(port)})
        sources = self._write_images(draft, free_size)
        any_batch = self._any_batch()
        for port in inputs:
            if port.name not in sources:
                name = port.name if is_input_name(port.name) else draft.fresh(port.name)
                draft.inputs[name] = _declaration(port, free_size, rows, any_batch=any_batch)
                sources[port.name] = name
        wiring = ", ".join(f"{key(port.name)} = {quoted(sources[port.name])}" for port in inputs)
        lines = [f"{name} = {value}" for name, value in self.keys.items()]
        lines += [f"inputs = {{ {wiring} }}"]
        lines += [f"sequence_outputs = {listed(sequences)}"] * bool(sequences)
        step = draft.add_step("model", lines)
        if self.head:
            self.head.write(draft, step)
        for port in self._unread():
            name = draft.fresh(f"{step}_{port.name}") if port.name in draft.outputs else port.name
            value = quoted(f"{step}.{port.name}")
            draft.outputs[name] = f"{value}  # {port.dtype} {list(port.shape) or ''}".rstrip()
        return draft

    def _write_images(self, draft: Draft, free_size: int) -> dict[str, str]:
        """Returns the step that feeds each of the model's inputs that comes from an image."""
        sources, first_size = {}, []
        for image in filter(None, map(self._image, self.model.inputs)):
            size = image.size(self.preparation, free_size)
            sources[image.port.name] = image.write(draft, self.preparation, size)
            if not draft.prepare:
                draft.prepare, first_size = sources[image.port.name], size
        if draft.prepare and self.feeds_sizes:
            sources |= self._write_sizes(draft, first_size)
        return sources

    def _write_sizes(self, draft: Draft, size: list[int]) -> dict[str, str]:
        values = [
            f"{[float(side) for side in size]}  # It must equal the size in {draft.prepare}.",
            f"[1.0, 1.0]  # With this, the model's boxes are in the pixels of {draft.prepare}.",
        ]
        names, sources = [port.name for port in self.model.inputs], {}
        for name, value in zip(SIZE_INPUTS, values, strict=True):
            if name in names:
                draft.taken.remove(name)
                lines = [f"constant = {value}", f'for_each = "{draft.prepare}"']
                sources[name] = draft.add_step(name, lines)
        if sources and not self.head:
            draft.outputs["Transform"] = f'"{draft.prepare}.Transform"'
            draft.remarks.append(
                "The model's boxes are in the prepared image's pixels. "
                "map_boxes takes them back to the source's, with the output Transform."
            )
        return sources


def _declaration(port: ModelPort, free_size: int, rows: int, *, any_batch: bool) -> str:
    fields = [f'type = "{port.dtype}"']
    shape = [-1, *port.shape[1:]] if any_batch else list(port.shape)
    # A model that declares no shape looks like one that declares a scalar, so an empty shape is
    # left out.
    if shape or port.dtype == "string":
        fields.append(f"shape = {shape}")
    later = 1 if rows > 1 else free_size
    example = [size if size > 0 else later if axis else rows for axis, size in enumerate(shape)]
    if example != [abs(size) for size in shape]:
        fields.append(f"example_shape = {example}")
    return f"{{ {', '.join(fields)} }}"
