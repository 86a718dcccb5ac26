"""The golden cases, whose format is described in tests/golden/README.md."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lodserve_kernels.registry import OPERATORS
from lodserve_proto.tensor import Tensor

FOLDER = Path(__file__).parents[1] / "golden"
CASES = sorted(
    f"{path.parent.name}/{path.stem}"
    for path in FOLDER.glob("*/*.npz")
    if path.parent.name in OPERATORS
)

PLAIN_NAMES = {
    "top_k": "top_k_v2",
    "multiclass_nms": "multiclass_nms3",
    "bilinear_interp": "bilinear_interp_v2",
    "nearest_interp": "nearest_interp_v2",
}


@dataclass
class Case:
    op: str
    inputs: dict
    attrs: dict
    outputs: dict
    rtol: float
    atol: float

    def check(self, got):
        for slot, want in self.outputs.items():
            assert_same(got[slot], want, rtol=self.rtol, atol=self.atol)


def cases_of(op):
    return [load_case(name) for name in CASES if name.startswith(f"{op}/")]


def load_case(name):
    with np.load(FOLDER / f"{name}.npz", allow_pickle=False) as file:
        arrays = dict(file)
    meta = json.loads(str(arrays["meta"]))
    sides = {"in": {}, "out": {}}
    for key in sorted(arrays):
        side, *path = key.split(".")
        if side not in sides:
            continue
        lod = [arrays[level] for k in range(8) if (level := f"lod.{key}.{k}") in arrays]
        tensor = Tensor(arrays[key], lod)
        if len(path) == 2:
            sides[side].setdefault(path[0], []).append(tensor)
        else:
            sides[side][path[0]] = tensor
    return Case(meta["op"], sides["in"], meta["attrs"], sides["out"], meta["rtol"], meta["atol"])


def assert_same(got, want, *, rtol=0, atol=0):
    assert (got.data.shape, got.data.dtype) == (want.data.shape, want.data.dtype)
    assert [level.tolist() for level in got.lod] == [level.tolist() for level in want.lod]
    if want.data.dtype.kind == "f":
        np.testing.assert_allclose(got.data, want.data, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(got.data, want.data)


def assert_all_same(got, want, rtol=0):
    assert list(got) == list(want)
    for slot in want:
        assert_same(got[slot], want[slot], rtol=rtol)
