"""The step that decodes an image input."""

import io
from collections.abc import Iterable

import numpy as np

from lodserve_kernels.signature import Slot
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_server.pipelines.scope import Scope, import_extra
from lodserve_server.pipelines.step import Run, Step


class ImageStep:
    def __init__(self, name: str, scope: Scope) -> None:
        self.reads = {"Image": name}
        self.outputs = [Slot("Out", "", ("uint8",), is_list=True)]
        self._pillow = import_extra("PIL.Image", "models")

    def reduce_for(self, steps: Iterable[Step]) -> None:
        pass

    def run(self, inputs: Tensors, run: Run) -> Tensors:
        images = []
        assert isinstance(inputs["Image"], list)
        for tensor in inputs["Image"]:
            if tensor.data.dtype != object:
                images.append(tensor)
                continue
            for encoded in tensor.data.flat:
                images.append(
                    Tensor(np.asarray(self._pillow.open(io.BytesIO(encoded)).convert("RGB")))
                )
        return {"Out": images}
