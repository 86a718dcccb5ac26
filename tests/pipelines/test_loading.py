import pytest

from lodserve import InvalidArgumentError, LodserveError
from lodserve_kernels.registry import find_operator
from lodserve_server.pipelines.loading import load_pipeline
from support.pipelines import RESOURCES, load, scaling_model, write_pipeline

SOUND = """
[inputs]
X = { type = "float32", shape = [-1, 2] }
[attrs]
axis = -1
[steps.model]
model = "model.onnx"
input = "X"
[steps.soft]
op = "softmax"
X = "model"
axis = "$axis"
[steps.last]
python = "steps.py:same"
inputs = { x = "soft" }
[outputs]
Out = "last"
"""
STEPS = """
def same(x):
    return x

def broken(x):
    return 1 / 0

def total(x):
    return x.data.sum(0, keepdims=True)

def levelled(x):
    return x.data - x.data.mean(0)

def centred(x):
    return x.data / len(x.data)
"""


def write(folder, text):
    return write_pipeline(folder / "mine", text, model_onnx=scaling_model(2), steps_py=STEPS)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "[inputs]",
            "[inputs",
            "not valid TOML: Expected ']' at the end of a table declaration (at line 3",
        ),
        pytest.param(
            "[inputs]",
            f"batching.max_wait_ms = {10**400}\n[inputs]",
            "max_wait_ms holds an int that is wider than 64 bits",
            id="wide",
        ),
        pytest.param("[inputs]", f"doc = {'9' * 5000}\n[inputs]", "is too long", id="long"),
        pytest.param("[inputs]", f"doc = {'[' * 5000}\n[inputs]", "nested too deeply", id="deep"),
        ("[inputs]", "[input]", "unknown key 'input'; did you mean 'inputs'?"),
        ("[inputs]", 'threads = "fast"\n[inputs]', "threads = 'fast', but must be one of"),
        ('"float32"', '"float"', "input X: unknown type 'float'; did you mean"),
        (
            "[-1, 2]",
            "[-1, 3]",
            "dry run: step model: x has shape [1, 3], but the model takes [-1, 2]",
        ),
        ("axis = -1", "axis = 0.5", "step soft: attribute axis = 0.5, but must be of type int"),
        ("axis = -1", "axis = { doc = 'x' }", "attribute axis: the key default is missing"),
        ("$axis", "$axes", "step soft: axis: unknown attribute 'axes'; did you mean 'axis'?"),
        ('"softmax"', '"sofmax"', "step soft: unknown operator 'sofmax'; did you mean 'softmax'?"),
        ('X = "model"', 'x = "model"', "step soft: unknown key 'x'; did you mean 'X'?"),
        ('X = "model"', "", "step soft: softmax also needs X"),
        ('X = "model"', 'X = "model.z"', "unknown value 'model.z'; did you mean 'model.y'?"),
        ('input = "X"', 'input = "soft"', "step model: x: unknown value 'soft'"),
        ('input = "X"', "", "step model: the model also needs the inputs x"),
        ('"model.onnx"', '"steps.py"', "step model: steps.py is not a usable model"),
        ('op = "softmax"', "", "step soft: it needs one of the keys op, model, python"),
        ("[steps.model]", "[steps.X]", "step X: an input already has this name"),
        (":same", ":other", "step last: steps.py has no function 'other'"),
        (":same", ":broken", "dry run: step last failed: ZeroDivisionError: division by zero"),
        ('Out = "last"', "Out = 3", "output Out: from = 3, but must be a string"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(LodserveError, match=r"^mine/pipeline\.toml: ") as refusal:
        load(write(tmp_path, SOUND.replace(old, new)))
    assert message in str(refusal.value)
    assert str(tmp_path) not in str(refusal.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("total", "has no row or outermost sequence"),
        ("centred", "changes when requests are joined"),
    ],
)
def test_batching_is_refused_where_it_would_change_an_answer(tmp_path, function, message):
    with pytest.raises(InvalidArgumentError, match=f"batching: output Out {message}"):
        load(write(tmp_path, "[batching]" + SOUND.replace("same", function)))


@pytest.mark.parametrize(
    ("levels", "function", "message"),
    [(0, "levelled", "changes when requests are joined"), (1, "centred", "has no row")],
)
def test_batching_is_refused_where_twin_requests_would_hide_it(tmp_path, levels, function, message):
    text = SOUND.replace("same", function).replace('x = "soft"', 'x = "model"')
    text = text.replace("[-1, 2]", f"[-1, 2], lod_levels = {levels}")
    with pytest.raises(InvalidArgumentError, match=f"batching: output Out {message}"):
        load(write(tmp_path, "[batching]" + text))


@pytest.mark.parametrize("keys", ["", "minimum = -5,", "type = 'int',"])
def test_an_attribute_keeps_the_operators_range(tmp_path, keys):
    text = f"""
        inputs.X = "float32"
        attrs.k = {{ {keys} default = 1, maximum = 3 }}
        steps.best = {{ op = "top_k", X = "X", k = "$k" }}
        outputs.Out = "best"
    """
    attr = load_pipeline(write_pipeline(tmp_path, text), RESOURCES).signature.attrs["k"]
    least = find_operator("top_k").signature.attrs["k"].minimum
    assert least >= 0
    assert (attr.minimum, attr.maximum) == (least, 3)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "pipeline.toml").write_text("format = 3\nnovelty = true")
    with pytest.raises(InvalidArgumentError, match="format = 3, but this version"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_be_saved_as_windows_does(tmp_path, encoding):
    file = write(tmp_path, "# café\n" + SOUND) / "pipeline.toml"
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert load(file.parent)({"X": [[1, 1]]})["Out"].data.tolist() == [[0.5, 0.5]]
