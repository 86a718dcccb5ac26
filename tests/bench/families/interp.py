import numpy as np

from bench import data, peers
from bench.row import Row

ONNX_MODES = {
    "bilinear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    "nearest": {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    },
}


def rows():
    for method in ONNX_MODES:
        yield resize(method, "NCHW", (1, 128, 40, 40), (80, 80))
        yield resize(method, "NCHW", (1, 21, 64, 64), (512, 512))
        yield resize(method, "NCHW", (1, 3, 1080, 1920), (640, 640))
        yield resize(method, "NHWC", (1, 1080, 1920, 3), (640, 640))
        yield resize(method, "NHWC", (1, 240, 320, 3), (480, 640))


def resize(method, layout, shape, size):
    x = data.normal(*shape)
    planar = layout == "NCHW"
    out_shape = (*shape[:2], *size) if planar else (1, *size, shape[3])
    # OpenCV takes one plane, or one image, at a time.
    out = np.empty(out_shape, np.float32)
    pairs = list(zip(x[0], out[0], strict=True)) if planar else [(x[0], out[0])]

    def on_opencv(cv2):
        flag = cv2.INTER_LINEAR if method == "bilinear" else cv2.INTER_NEAREST
        for source, target in pairs:
            cv2.resize(source, size[::-1], target, interpolation=flag)
        return out

    def on_paddle(paddle, X):
        call = getattr(paddle._C_ops, f"{method}_interp")
        return call(X, None, None, None, layout, -1, *size, [], method, False, 0)

    sizes = peers.Constant(np.array(out_shape))
    return Row(
        f"{method}_interp_v2",
        f"{layout} {'x'.join(map(str, shape[1:]))} to {size[0]}x{size[1]}",
        {"X": x},
        {
            "data_layout": layout,
            "out_h": size[0],
            "out_w": size[1],
            "align_corners": False,
            "align_mode": 0,
        },
        peers=[
            peers.opencv(on_opencv),
            *peers.onnx("Resize", x, None, None, sizes, **ONNX_MODES[method]),
            peers.paddle(on_paddle),
        ],
        copy=True,
        atol=1e-5,
    )
