"""What loading finds out about a model, and that the answers are right because of it."""

import json
import re

import numpy as np
import pytest
from onnx import helper, load_from_string

from lodserve import InvalidArgumentError, Tensor
from lodserve_proto.tensor import as_tensors
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import load_pipeline
from lodserve_server.runtimes.onnx_session import import_runtime
from support.pipelines import RESOURCES, onnx_model, write_pipeline

RNG = np.random.default_rng(0)
F = "float32"


class Served:
    """A pipeline of one model, which has the input x."""

    def __init__(self, folder, model, head, keys="", outputs='Out = "model"', **files):
        text = f'{head}\n[steps.model]\nmodel = "model.onnx"\n{keys}\n[outputs]\n{outputs}'
        self.folder, self.model = write_pipeline(folder, text, model_onnx=model, **files), model
        self.pipeline = load_pipeline(folder, RESOURCES)
        dry_run(self.pipeline)
        self.warnings = "\n".join(self.pipeline.findings.warnings)
        self.notes = "\n".join(self.pipeline.findings.notes)

    def __call__(self, x, **attrs):
        return self.pipeline.plan(as_tensors({"X": x}), attrs).run_here()

    def directly(self, x):
        return import_runtime().InferenceSession(self.model).run(None, {"x": x})[0]

    def load_as_format_2(self):
        file = self.folder / "pipeline.toml"
        file.write_text(file.read_text().replace("format = 1", "format = 2"))
        dry_run(load_pipeline(self.folder, RESOURCES))


def normal(*shape):
    return RNG.normal(size=shape).astype(F)


def rows(folder, model, shape, keys="", head=""):
    head += f'\n[inputs]\nX = {{ type = "float32", shape = {shape} }}'
    return Served(folder, model, head, f'input = "X"\n{keys}')


def lstm(time="T"):
    nodes = [("LSTM", ["x", "w", "r"], "h", {"hidden_size": 4}), ("Squeeze", ["h", "a"], "y", {})]
    ports = {"x": (F, [time, "B", 3])}, {"y": (F, [time, "B", 4])}
    return onnx_model(nodes, *ports, w=normal(1, 16, 3), r=normal(1, 16, 4), a=[1])


def on_rows(kind, reads=("x",), shape=("N", "B", 3), **attrs):
    return onnx_model(
        [(kind, reads, "y", attrs)], {"x": (F, ["N", "B", 3])}, {"y": (F, shape)}, zero=[0], at=0
    )


@pytest.mark.parametrize(
    "model",
    [
        lstm(),
        on_rows("Softmax", axis=0),
        on_rows("CumSum", ["x", "at"]),
        on_rows("ReduceMean", ["x", "zero"], [1, "B", 3]),
        on_rows("ReduceMax", ["x", "zero"], ["B", 3], keepdims=0),
        on_rows("Transpose", shape=["B", "N", 3], perm=[1, 0, 2]),
    ],
    ids=["lstm", "softmax", "cumsum", "mean", "max", "transpose"],
)
def test_a_first_axis_that_is_no_batch_is_never_split(tmp_path, model):
    served, x = rows(tmp_path, model, [-1, -1, 3]), normal(100, 1, 3)
    np.testing.assert_array_equal(served(x)["Out"].data, served.directly(x))
    assert "never split" in served.notes


def test_a_fixed_time_axis_is_neither_split_nor_padded(tmp_path):
    served = rows(tmp_path, lstm(4), [4, 1, 3])
    assert served.pipeline.signature.outputs["Out"].shape == (4, -1, 4)
    assert "never split" in served.notes
    assert "give the input that shape" in rows(tmp_path, lstm(4), [-1, 1, 3]).warnings


def test_split_overrides_the_probe(tmp_path):
    served, x = rows(tmp_path, lstm(), [-1, 1, 3], "split = true\nmax_batch = 2"), normal(4, 1, 3)
    np.testing.assert_array_equal(served(x)["Out"].data[2:], served.directly(x[2:]))


def test_calls_to_a_model_that_mixes_rows_are_not_joined(tmp_path):
    served = rows(tmp_path, lstm(), [-1, 1, 3], head="[batching]")
    assert served.pipeline.batching is None
    assert "remove [batching]" in served.warnings
    with pytest.raises(InvalidArgumentError, match=r"remove \[batching\]"):
        served.load_as_format_2()


def test_mixing_of_integers_turns_batching_off(tmp_path):
    text = """
        batching = {}
        inputs.X = { type = "int64", shape = [-1] }
        steps.f = { python = "steps.py:f", inputs.x = "X" }
        outputs.Out = "f"
    """
    write_pipeline(tmp_path, text, steps_py="def f(x): return x.data.cumsum()")
    dry_run(pipeline := load_pipeline(tmp_path, RESOURCES))
    assert pipeline.batching is None


def test_dynamic_quantisation_is_told_from_mixing(tmp_path):
    port = (F, ["N", 8])
    nodes = [("DequantizeLinear", ["q", "scale", "zero"], "y", {})]
    model = load_from_string(onnx_model(nodes, {"x": port}, {"y": port}))
    model.graph.node.insert(
        0, helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"])
    )
    served = rows(tmp_path, model.SerializeToString(), [-1, 8])
    assert "set max_batch = 1" in served.warnings
    served, x = rows(tmp_path, model.SerializeToString(), [-1, 8], "max_batch = 1"), normal(3, 8)
    assert not served.warnings
    np.testing.assert_array_equal(served(x)["Out"].data[1:2], served.directly(x[1:2]))


def test_a_random_model_is_not_said_to_mix(tmp_path):
    served = rows(tmp_path, on_rows("RandomUniformLike"), [-1, 1, 3])
    assert served(normal(40, 1, 3))["Out"].data.shape == (40, 1, 3)
    assert "random" in served.notes
    assert not served.warnings


IMAGES = """
[inputs]
X = "image"
[steps.prepare]
op = "prepare_image"
Image = "X"
size = [4, 4]
"""


def detector(batch, threshold=0.5, *, leading_one=False):
    """A row of (image, channel) for each bright channel."""
    nodes = [
        ("ReduceMean", ["x", "axes"], "mean", {"keepdims": 0}),
        ("Greater", ["mean", "threshold"], "bright", {}),
        ("NonZero", ["bright"], "found", {}),
        ("Transpose", ["found"], "rows", {}),
        ("Unsqueeze", ["rows", "zero"], "y", {})
        if leading_one
        else ("Identity", ["rows"], "y", {}),
    ]
    ports = {"x": (F, [batch, 3, 4, 4])}, {"y": ("int64", [1] * leading_one + ["K", 2])}
    return onnx_model(nodes, *ports, axes=[2, 3], threshold=np.float32(threshold), zero=[0])


def photos(shown):
    return [np.tile(np.isin(range(3), each) * 255, (4, 4, 1)).astype(np.uint8) for each in shown]


@pytest.mark.parametrize("batch", ["N", 1, 2])
@pytest.mark.parametrize("threshold", [0.5, 0.999])  # With the second, no probe finds anything.
def test_detections_get_a_sequence_for_each_image(tmp_path, batch, threshold):
    served = Served(
        tmp_path, detector(batch, threshold), "[batching]" + IMAGES, 'input = "prepare"'
    )
    assert served.pipeline.batching
    for shown in [[[1]], [[]], [[0, 2], []], [[0], [1]], [[2], [], [0, 1, 2]] * 11]:
        assert [rows[:, 1].tolist() for rows in served(photos(shown))["Out"].sequences()] == shown


def test_one_detection_in_each_made_up_image_is_not_a_row_for_each(tmp_path):
    nodes = [
        ("ReduceMax", ["x", "axes"], "most", {"keepdims": 0}),
        ("NonZero", ["most"], "found", {}),
        ("Transpose", ["found"], "y", {}),
    ]
    ports = {"x": (F, ["N", 3, 4, 4])}, {"y": ("int64", ["K", 1])}
    served = Served(
        tmp_path, onnx_model(nodes, *ports, axes=[1, 2, 3]), IMAGES, 'input = "prepare"'
    )
    assert served(photos([[], [1]]))["Out"].lod[0].tolist() == [0, 0, 1]


def test_detections_behind_a_batch_axis_need_a_key(tmp_path):
    model, shown = detector(1, leading_one=True), [[0, 2], [], [1]]
    served = Served(tmp_path, model, IMAGES, 'input = "prepare"')
    assert 'set sequence_outputs = ["y"]' in served.warnings
    with pytest.raises(InvalidArgumentError, match="sequence_outputs"):
        served(photos(shown))
    served = Served(tmp_path, model, IMAGES, 'input = "prepare"\nsequence_outputs = ["y"]')
    assert [rows[:, 1].tolist() for rows in served(photos(shown))["Out"].sequences()] == shown


def test_a_model_that_only_claims_any_batch_runs_each_image_alone(tmp_path):
    ports = {"x": (F, ["N", 3, 4, 4])}, {"y": (F, ["N", 48])}
    model = onnx_model([("Reshape", ["x", "one"], "y", {})], *ports, one=[1, 48])
    out = Served(tmp_path, model, IMAGES, 'input = "prepare"')(photos([[0], [], [0, 1]]))["Out"]
    assert out.data.sum(1).round().tolist() == [16, 0, 32]


def test_a_step_that_saw_no_rows_is_still_tested(tmp_path):
    head = """
        inputs.X = { type = "float32", shape = [-1, 1, 3] }
        steps.kept = { python = "steps.py:f", inputs.x = "X" }
    """
    code = "def f(x): return x.data[x.data.any((1, 2))]"
    served, x = Served(tmp_path, lstm(), head, 'input = "kept"', steps_py=code), normal(50, 1, 3)
    np.testing.assert_array_equal(served(x)["Out"].data, served.directly(x))


SEQUENCES = 'inputs.X = { type = "float32", shape = [-1, 2], lod_levels = 1 }'


def sequences(folder, nodes, shape, keys="", length="T", **constants):
    model = onnx_model(nodes, {"x": (F, ["N", length, 2])}, {"y": (F, shape)}, **constants)
    return Served(folder, model, SEQUENCES, f'input = "X"\nsequence_axis = 1\n{keys}')


def test_padding_that_changes_the_answer_is_left_out(tmp_path):
    served = sequences(tmp_path, [("ReduceMean", ["x", "a"], "y", {"keepdims": 0})], None, a=[1])
    x = Tensor.from_lengths(normal(11, 2), [3, 5, 3])
    want = [each.mean(0) for each in x.sequences()]
    np.testing.assert_allclose(served(x)["Out"].data, want, atol=1e-6)
    assert "only equal lengths" in served.notes


def test_sequences_that_affect_each_other_run_alone(tmp_path):
    served = sequences(tmp_path, [("Softmax", ["x"], "y", {"axis": 0})], ["N", "T", 2])
    assert (served(Tensor.from_lengths(normal(6, 2), [3, 3]))["Out"].data == 1).all()


def test_an_open_axis_that_does_not_grow_is_no_sequence(tmp_path):
    nodes = [
        ("ReduceSum", ["x", "a"], "sum", {"keepdims": 0}),
        ("Shape", ["sum"], "shape", {}),
        ("Abs", ["shape"], "hidden", {}),
        ("Reshape", ["sum", "hidden"], "y", {}),
    ]
    served = sequences(tmp_path, nodes, ["N", "D"], a=[1])
    assert served.pipeline.steps["model"]._feeder.model.outputs[0].shape == (-1, -1)
    out = served(Tensor.from_lengths(np.ones((3, 2)), [1, 2]))["Out"]
    assert (out.data.tolist(), out.lod) == ([[1, 1], [2, 2]], ())


def test_a_sequence_may_run_along_a_later_axis(tmp_path):
    nodes, x = [("Transpose", ["x"], "y", {"perm": [0, 2, 1]})], normal(5, 2)
    assert 'set sequence_outputs = ["y"]' in sequences(tmp_path, nodes, ["N", 2, "T"]).warnings
    served = sequences(tmp_path, nodes, ["N", 2, "T"], 'sequence_outputs = ["y"]')
    out = served(Tensor.from_lengths(x, [2, 3]))["Out"]
    assert (out.data.tolist(), out.lod[0].tolist()) == (x.tolist(), [0, 2, 5])
    assert served.pipeline.signature.outputs["Out"].shape == (-1, 2)


def test_as_many_classes_as_positions_are_no_sequence(tmp_path):
    x = Tensor.from_lengths(normal(5, 2), [2, 3])
    pooled = [("ReduceSum", ["x", "a"], "s", {"keepdims": 0}), ("MatMul", ["s", "w"], "y", {})]
    served = sequences(tmp_path, pooled, ["N", 8], length=8, a=[1], w=normal(2, 8))
    assert served(x)["Out"].data.shape == (2, 8)
    tags = [("ReduceSum", ["x", "a"], "y", {"keepdims": 0})]
    assert sequences(tmp_path, tags, ["N", 8], length=8, a=[2])(x)["Out"].data.shape == (5,)


def test_a_model_that_shortens_sequences_needs_no_key(tmp_path):
    nodes = [("Slice", ["x", "start", "end", "a", "step"], "y", {})]
    served = sequences(tmp_path, nodes, ["N", "U", 2], start=[0], end=[999], a=[1], step=[2])
    x = Tensor.from_lengths(normal(12, 2), [5, 2, 5])
    assert [s.tolist() for s in served(x)["Out"].sequences()] == [
        s[::2].tolist() for s in x.sequences()
    ]


@pytest.mark.parametrize("shape", [["N", "T"], ["N", 1, 1, "T"], ["N", "T", 1], ["N", 1, "T", "T"]])
def test_the_step_fills_in_masks_positions_and_lengths(tmp_path, shape):
    made = {"m": (F, shape), "p": ("int32", ["N", "T"]), "n": ("int64", ["N"])}
    nodes = [("Flatten", ["m"], "flat", {}), ("ReduceSum", ["flat", "a"], "M", {"keepdims": 0})]
    nodes += [("Identity", ["p"], "P", {}), ("Identity", ["n"], "L", {})]
    outputs = {"M": (F, ["N"]), "P": made["p"], "L": made["n"]}
    model = onnx_model(nodes, {"x": (F, ["N", "T", 2])} | made, outputs, a=[1])
    keys = """
        input = "X"
        sequence_axis = 1
        min_length = 3
        mask = "m"
        mask_values = [0, -10]
        positions = "p"
        lengths = "n"
    """
    served = Served(tmp_path, model, SEQUENCES, keys, 'M = "model"\nP = "model.P"\nL = "model.L"')
    out, rows = served(Tensor.from_lengths(normal(5, 2), [2, 3])), 3 ** (shape.count("T") - 1)
    assert [out[name].data.tolist() for name in "MPL"] == [[-10 * rows, 0], [0, 1, 0, 1, 2], [2, 3]]


def texts(folder, model, keys="", max_length=4, **padding):
    words = {"!": 0, "<pad>": 1, "<unk>": 2, "a": 3, "cat": 4}
    usual = {"strategy": "BatchLongest", "direction": "Right", "pad_type_id": 0, "pad_token": "x"}
    tokenizer = {
        "version": "1.0",
        "padding": usual | padding if padding else None,
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"},
    }
    head = f"""
        inputs.X = {{ type = "string", example = ["a"] }}
        steps.tokens = {{ tokenizer = "tokenizer.json", input = "X", max_length = {max_length} }}
    """
    keys += '\ninput = "tokens"\nsequence_axis = 1'
    return Served(folder, model, head, keys, tokenizer_json=json.dumps(tokenizer))


ECHO = onnx_model([("Abs", ["x"], "y", {})], {"x": ("int64", ["N", 4])}, {"y": ("int64", ["N", 4])})


@pytest.mark.parametrize(
    ("padding", "key", "want"),
    [
        ({"pad_id": 2}, "", [3, 4, 2, 2]),
        ({"pad_id": 2, "direction": "Left"}, "", [2, 2, 3, 4]),
        ({}, "", [3, 4, 1, 1]),
        ({"pad_id": 2}, "pad_value = 0", [3, 4, 0, 0]),
    ],
)
def test_tokens_are_padded_as_the_tokenizer_says(tmp_path, padding, key, want):
    served = texts(tmp_path, ECHO, f"sequence_outputs = []\n{key}", **padding)
    assert served(["a cat"])["Out"].data.tolist() == [want]
    assert texts(tmp_path, ECHO, key, **padding)(["a cat"])["Out"].data.tolist() == [3, 4]


def test_a_max_length_past_the_models_positions_shows_at_load(tmp_path):
    nodes = [
        ("Equal", ["x", "x"], "true", {}),
        ("Cast", ["true"], "ones", {"to": 7}),
        ("CumSum", ["ones", "axis"], "positions", {"exclusive": 1}),
        ("Gather", ["table", "positions"], "y", {}),
    ]
    ports = {"x": ("int64", ["N", "T"])}, {"y": (F, ["N", "T"])}
    model = onnx_model(nodes, *ports, axis=1, table=normal(20))
    assert not texts(tmp_path, model, max_length=20).warnings
    assert "max_length = 4" in texts(tmp_path, ECHO, max_length=5).warnings
    served = texts(tmp_path, model, max_length=256)
    assert "max_length = 20" in served.warnings
    with pytest.raises(InvalidArgumentError, match="max_length = 20"):
        served.load_as_format_2()


def test_a_refused_input_is_the_callers_error_and_shows_no_source(tmp_path):
    ports = {"x": (F, ["N", "M"])}, {"y": (F, None)}
    for node, reason in [("Add", "broadcast"), ("Reshape", "cannot be reshaped")]:
        k = normal(3) if node == "Add" else [-1, 3]
        model = onnx_model([(node, ["x", "k"], "y", {})], *ports, k=k)
        head = 'inputs.X = { type = "float32", example_shape = [1, 3] }'
        with pytest.raises(InvalidArgumentError, match=f"{node} node refuses.*{reason}") as error:
            Served(tmp_path, model, head, 'input = "X"')(normal(1, 2))
        assert not re.search("/|::", str(error.value))


def test_constants_and_attributes_feed_models_and_operators(tmp_path):
    ports = {"k": (F, ["N", 2]), "x": (F, ["N", 2]), "gain": (F, [])}, {"y": (F, ["N", 4])}
    nodes = [("Concat", ["x", "k"], "both", {"axis": 1}), ("Mul", ["both", "gain"], "y", {})]
    head = """
        inputs.X = { type = "float32", shape = [-1, 2] }
        attrs.gain = 1.0
        steps.k = { constant = [1, 2], type = "float32", for_each = "X" }
        steps.gain = { constant = "$gain" }
        steps.flat = { constant = 7.0, shape = [1, 4] }
        steps.even = { op = "softmax", X = "flat" }
    """
    keys = 'inputs = { k = "k", x = "X", gain = "gain" }'
    served = Served(tmp_path, onnx_model(nodes, *ports), head, keys, 'Out = "model"\nE = "even"')
    out = served(np.zeros((40, 2)), gain=3.0)
    assert out["Out"].data.tolist() == [[0, 0, 3, 6]] * 40
    assert out["E"].data.tolist() == [[0.25] * 4]


@pytest.mark.parametrize(
    ("shape", "style", "said"),
    [
        ([1, 300, 6], "yolov8", "296 classes, but that is the shape of an end-to-end export"),
        ([1, 300, 6], "yolov5", "end-to-end"),
        ([1, 6300, 85], "yolov8", 'looks like "yolov5"'),
        ([1, 84, 2100], "yolov5", 'looks like "yolov8"'),
        ([1, 84, 2100], "yolov8", None),
        ([1, 6300, 6], "yolov5", None),
    ],
)
def test_a_head_of_another_layout_is_named(tmp_path, shape, style, said):
    text = f"""
        inputs.X = {{ type = "float32", shape = {shape} }}
        steps.decode = {{ op = "decode_center_boxes", X = "X", style = "{style}" }}
        outputs.Out = "decode"
    """
    dry_run(pipeline := load_pipeline(write_pipeline(tmp_path, text), RESOURCES))
    warnings = pipeline.findings.warnings
    assert said in warnings[0] if said else not warnings


def test_labels_that_a_misread_head_makes_too_few_are_refused_with_that_cause(tmp_path):
    text = """
        inputs.X = { type = "float32", shape = [1, 300, 6] }
        steps.decode = { op = "decode_center_boxes", X = "X", style = "yolov8" }
        steps.best = { op = "arg_max", X = "decode.Scores", axis = 1 }
        steps.names = { labels = "labels.txt", input = "best" }
        outputs.Out = "names"
    """
    file = write_pipeline(tmp_path, text, labels_txt="cat\ndog\n") / "pipeline.toml"
    file.write_text(file.read_text().replace("format = 1", "format = 2"))
    with pytest.raises(InvalidArgumentError, match=r"2 labels, .* step decode: .* end-to-end"):
        dry_run(load_pipeline(tmp_path, RESOURCES))
