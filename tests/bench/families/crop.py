import numpy as np

from bench import data, peers
from bench.row import Row


def rows():
    yield crop("3x640x640 from 1080p", data.normal(3, 1080, 1920), [0, 220, 640], [3, 640, 640])


def crop(work, x, offsets, shape):
    ends = np.add(offsets, shape)
    window = tuple(map(slice, offsets, ends.tolist()))
    return Row(
        "crop",
        work,
        {"X": x},
        {"offsets": offsets, "shape": shape},
        peers=[
            peers.numpy(lambda: x[window].copy()),
            *peers.onnx("Slice", x, peers.Constant(np.array(offsets)), peers.Constant(ends)),
            peers.paddle(lambda paddle, X: paddle._C_ops.crop(X, shape, offsets)),
        ],
        copy=True,
        rtol=0,
        atol=0,
    )
