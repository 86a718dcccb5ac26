"""Tensors to and from tritonclient, by the conventions of docs/migrating.md."""

import itertools

from tritonclient.grpc import InferInput
from tritonclient.utils import np_to_triton_dtype

from lodserve import Tensor
from support.oip import flattened


def call_of(model, inputs, attrs=None):
    """The keyword arguments of `infer`."""
    return {
        "model_name": model,
        "inputs": [
            InferInput(name, data.shape, np_to_triton_dtype(data.dtype)).set_data_from_numpy(data)
            for name, data in flattened(inputs).items()
        ],
        "parameters": {
            name: ",".join(map(str, value)) if isinstance(value, list) else value
            for name, value in (attrs or {}).items()
        },
    }


def tensors_of(result):
    def lod(name):
        levels = (result.as_numpy(f"{name}.lod.{k}") for k in itertools.count())
        return list(itertools.takewhile(lambda level: level is not None, levels))

    names = [output.name for output in result.get_response().outputs if ".lod." not in output.name]
    return {name: Tensor(result.as_numpy(name), lod(name)) for name in names}
