"""A user's program, on our client or on Triton's. Give lodserve or Triton, an address, a target
and an input's file, whose stem names the input.

It saves its first answer beside that file. Then, for each number that it reads, it makes so many
calls and prints their seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np


def on_lodserve(address, target):
    from lodserve import Client

    client = Client(address, timeout=60)

    def call(name, value):
        return {key: tensor.data for key, tensor in client.run(target, {name: value}).items()}

    return call


def on_triton(address, target):
    from tritonclient.grpc import InferenceServerClient, InferInput
    from tritonclient.utils import np_to_triton_dtype

    client = InferenceServerClient(address)
    outputs = [output.name for output in client.get_model_metadata(target).outputs]

    def call(name, value):
        array = np.array([value], object) if isinstance(value, bytes) else value
        tensor = InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        tensor.set_data_from_numpy(array)
        result = client.infer(target, [tensor], client_timeout=60)
        return {key: result.as_numpy(key) for key in outputs}

    return call


def main(kind, address, target, file):
    call = {"lodserve": on_lodserve, "Triton": on_triton}[kind](address, target)
    name, value = file.stem, np.load(file) if file.suffix == ".npy" else file.read_bytes()
    numeric = {key: each for key, each in call(name, value).items() if each.dtype.kind in "fi"}
    np.savez(file.with_name("answer.npz"), **numeric)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            call(name, value)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:4], Path(sys.argv[4]))
