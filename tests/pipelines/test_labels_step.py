import dataclasses

import numpy as np
import pytest

from lodserve import InvalidArgumentError, Tensor
from lodserve_kernels.limits import Limits
from lodserve_proto.errors import TooLargeError
from support.pipelines import RESOURCES, load, write_pipeline


def naming(folder, content, *, kind="txt", keys="", declared='"int64"', resources=RESOURCES):
    text = f"""
        inputs.X = {declared}
        outputs.Out = "names"
        [steps.names]
        labels = "labels.{kind}"
        input = "X"
        {keys}
    """
    call = load(write_pipeline(folder, text, **{f"labels_{kind}": content}), resources)
    return lambda classes: call({"X": classes})["Out"]


@pytest.mark.parametrize(
    "content",
    [
        "cat\ncafé\nhot dog".encode(),
        "cat\r\ncafé\r\nhot dog\r\n\r\n \r\n".encode("utf-8-sig"),
        " cat \rcafé\t\rhot dog\r".encode("utf-16"),
    ],
)
def test_labels_keep_the_shape_and_the_lod(tmp_path, content):
    out = naming(tmp_path, content)(Tensor([[2, 0], [1, 1]], [[0, 0, 2]]))
    assert out.data.tolist() == [["hot dog", "cat"], ["café", "café"]]
    assert out.lod[0].tolist() == [0, 0, 2]


def test_a_column_of_detections_gives_a_label_for_each_row(tmp_path):
    declared = '{ type = "float32", shape = [-1, 2] }'
    names = naming(tmp_path, "cat\ndog", keys="column = 0", declared=declared)
    assert names([[1, 0.9], [0, 0.8]]).data.tolist() == ["dog", "cat"]
    assert names(np.zeros((0, 2))).data.shape == (0,)
    for odd in (0.5, np.nan, np.inf):
        with pytest.raises(InvalidArgumentError, match=f"class {odd} has no label"):
            names([[odd, 0.9]])


def test_joining_spells_each_sequence_and_keeps_the_outer_levels(tmp_path):
    declared = '{ type = "int64", shape = [-1, 1], lod_levels = 2 }'
    spell = naming(tmp_path, '["", "a", " "]', kind="json", keys="join = true", declared=declared)
    out = spell(Tensor([[1], [2], [0], [1], [1]], [[0, 2, 3], [0, 4, 4, 5]]))
    assert out.data.tolist() == ["a a", "", "a"]
    assert [level.tolist() for level in out.lod] == [[0, 2, 3]]


@pytest.mark.parametrize("number", [-1, 2])
def test_a_number_without_a_label_is_named(tmp_path, number):
    with pytest.raises(InvalidArgumentError, match=f"class {number} has no label: .* 0 to 1"):
        naming(tmp_path, "cat\ndog\n\n")([0, number])


def test_labels_stay_within_the_output_limit(tmp_path):
    names = naming(
        tmp_path, "cat", resources=dataclasses.replace(RESOURCES, limits=Limits(max_output_size=30))
    )
    assert names([0] * 10).data.size == 10
    with pytest.raises(TooLargeError):
        names([0] * 11)


@pytest.mark.parametrize(
    ("kind", "content", "keys", "message"),
    [
        ("txt", "cat\n\ndog", "", "line 2 of labels.txt is blank"),
        ("txt", b"\ncat", "", "line 1 of labels.txt is blank"),
        ("txt", "cat\ncafé".encode("cp1252"), "", "line 2 of labels.txt is not UTF-8"),
        ("txt", "\n", "", "holds no labels"),
        ("json", '["cat",]', "", "not valid JSON.*line 1"),
        ("json", '{"model": "cat"}', "", "must hold a list of names"),
        ("json", '["cat", 1]', "", "label 1 of labels.json is 1"),
        ("txt", "cat", "column = 0", "must be rows with a column 0"),
        ("txt", "cat", "join = true", "no LoD"),
    ],
)
def test_a_mistake_is_refused_at_loading(tmp_path, kind, content, keys, message):
    with pytest.raises(InvalidArgumentError, match=message):
        naming(tmp_path, content, kind=kind, keys=keys)
