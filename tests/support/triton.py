"""Tensors to and from tritonclient, by the conventions of docs/migrating.md."""

import itertools

import tritonclient.grpc
from tritonclient.utils import np_to_triton_dtype

from lodserve import Tensor
from support.oip import flattened


def call_of(model, inputs, attrs=None, triton=tritonclient.grpc, **options):
    """The keyword arguments of `infer`. `triton` is the client's module."""

    def given(name, data):
        empty = triton.InferInput(name, data.shape, np_to_triton_dtype(data.dtype))
        return empty.set_data_from_numpy(data, **options)

    return {
        "model_name": model,
        "inputs": [given(name, data) for name, data in flattened(inputs).items()],
        "parameters": {
            name: ",".join(map(str, value)) if isinstance(value, list) else value
            for name, value in (attrs or {}).items()
        },
    }


def tensors_of(result):
    def lod(name):
        levels = (result.as_numpy(f"{name}.lod.{k}") for k in itertools.count())
        return list(itertools.takewhile(lambda level: level is not None, levels))

    reply = result.get_response()
    if isinstance(reply, dict):
        listed = [output["name"] for output in reply["outputs"]]
    else:
        listed = [output.name for output in reply.outputs]
    names = [name for name in listed if ".lod." not in name]
    return {name: Tensor(result.as_numpy(name), lod(name)) for name in names}
