"""The table `[per_image]`, with which a pipeline's steps get one image at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lodserve_kernels.limits import Limits
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor
from lodserve_server.pipelines.joining import concatenate
from lodserve_server.pipelines.step import Step, keeps_state
from lodserve_server.pipelines.table import Table, inside


@dataclass(frozen=True)
class PerImage:
    input: str  # This is also the name of the step that decodes it.
    max_images: int
    limits: Limits

    def split(self, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The decoder's outputs for each image."""
        prefix = f"{self.input}."
        decoded = {key: value for key, value in values.items() if key.startswith(prefix)}
        count = max(map(_count, decoded.values()), default=0)
        # No step sees the whole batch, so no step's limits bound the work of the call.
        if count > self.max_images:
            raise TooLargeError(
                f"{self.input} has more than the pipeline's limit of {self.max_images} images"
            )
        # An empty batch runs too, since only the steps know their outputs' shapes.
        return [
            {
                key: value[at : at + 1]
                if isinstance(value, list)
                else Tensor(value.data[at : at + 1])
                for key, value in decoded.items()
            }
            for at in range(max(count, 1))
        ]

    def check_size(self, size: int) -> None:
        if size > self.limits.max_output_size:
            raise TooLargeError(f"the images' results are past {self.limits.output_limit()}")


def _count(value: Tensor | list[Tensor]) -> int:
    return len(value if isinstance(value, list) else value.data)


def joined(name: str, parts: Sequence[Tensor]) -> Tensor:
    if len(shapes := {part.data.shape[1:] for part in parts}) > 1:
        raise InvalidArgumentError(
            f"the rows of {name} are {list(min(shapes))} for one image and {list(max(shapes))} "
            "for another; send one image at a time"
        )
    if not parts[0].data.ndim:
        raise InvalidArgumentError(f"{name} is a scalar, but [per_image] joins outputs by rows")
    return concatenate(parts)


def read_per_image(
    document: Table, inputs: list[str], images: list[str], steps: Mapping[str, Step], limits: Limits
) -> PerImage | None:
    if "per_image" not in document.values:
        return None
    with inside("per_image"):
        table = Table(document.values["per_image"], ["max_images"])
        if len(inputs) != 1 or inputs != images:
            raise InvalidArgumentError("the pipeline must have one input, of type image")
        if "batching" in document.values:
            raise InvalidArgumentError("it runs each image alone, so it cannot go with [batching]")
        if name := next((name for name in steps if keeps_state(steps[name])), None):
            raise InvalidArgumentError(f"it cannot go with step {name}, which keeps a state")
        return PerImage(inputs[0], table.integer("max_images", 64, least=1), limits)
