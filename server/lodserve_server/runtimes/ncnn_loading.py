"""Loads an ncnn network. As a script, it tries that in a process which may crash.

It imports nothing of lodserve, so that the script starts quickly.
"""

import ctypes
import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load(ncnn: Any, text: str, weights: Path, options: dict[str, int]) -> Any:
    """Raises ValueError unless the layers take exactly the bytes that `weights` has."""
    net = ncnn.Net()
    for name, value in options.items():
        setattr(net.opt, name, value)
    if net.load_param_mem(text):
        raise ValueError("ncnn cannot read its layers")
    with weights.open("rb") as file:
        size, wanted = os.fstat(file.fileno()).st_size, [0]

        # ncnn's own reader does not tell how much of the file it has used.
        class Reader(ncnn.DataReader):  # type: ignore[misc]
            def read(self, buffer: object, count: int) -> int:
                wanted[0] += count
                address = _capsule_pointer(buffer, None) if count else 0
                return file.readinto((ctypes.c_char * count).from_address(address))

        status = net.load_model(Reader())
    if wanted[0] > size:
        raise ValueError(f"{weights.name} is cut short, or belongs to another model")
    if status:
        raise ValueError("ncnn cannot load its weights")
    if wanted[0] < size:
        raise ValueError(
            f"its layers take {wanted[0]} of the {size} bytes of {weights.name}, "
            "which may belong to another model"
        )
    return net


if __name__ == "__main__":
    text, weights, options = json.load(sys.stdin)
    try:
        load(importlib.import_module("ncnn"), text, Path(weights), options)
    except ValueError as error:
        sys.stdout.write(str(error))
