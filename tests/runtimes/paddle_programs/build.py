"""Writes the programs here, and Paddle's results for them. It needs paddlepaddle 2.6.2.

Each is a tiny detector with random weights and PaddleDetection's three inputs.
"""

from pathlib import Path

import numpy as np
import paddle
from paddle.base.layer_helper import LayerHelper

MATRIX = {
    "score_threshold": 0.01,
    "post_threshold": 0.35,
    "nms_top_k": 30,
    "keep_top_k": -1,
    "background_label": 1,
    "normalized": False,
    "use_gaussian": True,
    "gaussian_sigma": 1.3,
}
MULTICLASS = {
    "score_threshold": 0.3,
    "nms_threshold": 0.7,
    "nms_eta": 0.9,
    "nms_top_k": -1,
    "keep_top_k": 50,
    "background_label": 0,
    "normalized": False,
}


def nms(kind, boxes, scores, attrs):
    helper = LayerHelper(kind)
    made = map(helper.create_variable_for_type_inference, ["float32", "int32", "int32"])
    counts = "RoisNum" if kind == "matrix_nms" else "NmsRoisNum"
    outputs = dict(zip(["Out", counts, "Index"], made, strict=True))
    inputs = {"BBoxes": boxes, "Scores": scores}
    helper.append_op(type=kind, inputs=inputs, attrs=attrs, outputs=outputs)
    return outputs.values()


def drop_call_stacks(path):
    """Paddle records the paths of the Python files that made each operator."""
    program = paddle.static.deserialize_program(path.read_bytes())
    for op in program.global_block().ops:
        op._remove_attr("op_callstack")
    path.write_bytes(program.desc.serialize_to_string())


def build(name, kind, attrs, *, goes_on=False):
    paddle.seed(1)
    main, start = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, start), paddle.utils.unique_name.guard():
        shape = paddle.static.data("im_shape", [-1, 2])
        image = paddle.static.data("image", [-1, 3, -1, -1])
        scale = paddle.static.data("scale_factor", [-1, 2])
        head = paddle.nn.functional.sigmoid(paddle.static.nn.conv2d(image, 7, 4, stride=4))
        head = paddle.reshape(head, [0, 7, -1])
        cells = paddle.transpose(head, [0, 2, 1])
        corner, size = cells[:, :, 0:2] * 0.5, cells[:, :, 2:4] * 0.5
        height, width = paddle.split(shape / scale, 2, axis=1)
        sides = paddle.unsqueeze(paddle.concat([width, height, width, height], 1), 1)
        boxes = paddle.concat([corner, corner + size], 2) * sides
        out, counts, index = nms(kind, boxes, head[:, 4:7, :], attrs)
        outputs = [out * 2.0, counts] if goes_on else [out, counts, index, head.mean(axis=2)]
    executor = paddle.static.Executor()
    executor.run(start)
    paddle.static.save_inference_model(name, [shape, image, scale], outputs, executor, program=main)
    drop_call_stacks(Path(f"{name}.pdmodel"))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 32, 48, 3), np.uint8)
    prepared = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    feed = {
        "image": prepared.astype("float32").transpose(0, 3, 1, 2),
        "im_shape": np.float32([[32, 48]] * 2),
        "scale_factor": np.ones((2, 2), "float32"),
    }
    results = executor.run(main, feed=feed, fetch_list=outputs, return_numpy=False)
    np.savez(f"{name}.npz", *map(np.array, results))


if __name__ == "__main__":
    paddle.enable_static()
    build("gaussian", "matrix_nms", MATRIX)
    build("eta", "multiclass_nms3", MULTICLASS)
    build("after", "matrix_nms", MATRIX, goes_on=True)
