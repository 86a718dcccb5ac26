import numpy as np

from bench import data, peers
from bench.row import Row

STRIDE, POOLED = 16, 7


def rows():
    yield roi_align(300, 2)
    yield roi_align(100, 0)
    yield roi_align(2, 2)


def roi_align(count, ratio):
    x = data.normal(1, 256, 50, 68)
    corners = np.sort(data.rng().random((count, 2, 2), np.float32), axis=1)
    rois = (corners * np.float32([68, 50]) * STRIDE).reshape(count, 4)
    return Row(
        "roi_align",
        f"{count} regions of 256x50x68 to 7x7, {f'{ratio}x{ratio}' if ratio else 'adaptive'} grid",
        {"X": x, "ROIs": rois, "RoisNum": np.int32([count])},
        {
            "pooled_height": POOLED,
            "pooled_width": POOLED,
            "spatial_scale": 1 / STRIDE,
            "sampling_ratio": ratio,
            "aligned": True,
        },
        peers=[
            *peers.onnx(
                "RoiAlign",
                x,
                rois,
                np.zeros(count, np.int64),
                output_height=POOLED,
                output_width=POOLED,
                spatial_scale=1 / STRIDE,
                sampling_ratio=ratio,
            ),
            peers.paddle(on_paddle, ratio),
        ],
        # The peers place their samples in float32.
        atol=2e-4,
    )


def on_paddle(paddle, ratio, X, ROIs, RoisNum):
    return paddle._C_ops.roi_align(X, ROIs, RoisNum, POOLED, POOLED, 1 / STRIDE, ratio, True)
