import json

import pytest

from lodserve import InvalidArgumentError
from lodserve_server.pipelines.steps.labels import read_labels

PETS = ["cat", "hot dog", "3d printer"]
BY_NUMBER = dict(enumerate(PETS))


def read(folder, name, text):
    (folder / name).write_text(text, "utf-8")
    return read_labels(folder / name)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{{}}{mark}{{}}" for mark in (" ", "  ", "\t", ":", ": ", " = ", ",", ";", ". ", ") ")),
        '{},"{}"',
        '"{}";"{}";;\n;;',
        "{}.0,{},",
        " 00{}: '{}',",
    ],
)
def test_numbered_lines_go_by_their_numbers(tmp_path, line):
    text = "\n\n".join(line.format(number, PETS[number]) for number in (2, 0, 1))
    assert read(tmp_path, "labels.txt", text) == PETS


def test_a_skipped_class_is_named_by_its_number(tmp_path):
    assert read(tmp_path, "a.txt", "0 - ant\n2 - cow\n3 - doe") == ["ant", "1", "cow", "doe"]
    assert read(tmp_path, "a.json", '{"2": "cow", "1": "bee"}') == ["0", "bee", "cow"]


@pytest.mark.parametrize(
    "lines",
    [
        ["10 downing street", "big ben", "london eye"],
        ["10 downing street", "221 baker street"],
        ["10 downing street"],
        ["n01440764 tench, Tinca tinca", "n01443537 goldfish"],
        ["1 star", "2 stars", "3 stars"],
        ["0 km/h", "30 km/h", "50 km/h"],
        ["0-2", "4-6", "8-12"],
        ["0 - 2 years", "3 - 9 years", "10 to 19"],
        ["1:1", "4:3", "16:9"],
        ["0.5", "1.5"],
        ["0", "1", "2"],
        ["[UNK]", "[PAD]"],
        ["{", "}"],
        ["\u3000", "a", " ", "'", "\u2028", "b", "c", "d", " "],
    ],
)
def test_names_that_only_look_like_more_stay_whole(tmp_path, lines):
    assert read(tmp_path, "labels.txt", "\n".join(lines) + "\n") == lines


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(PETS)),
        ("a.json", json.dumps(dict(reversed(BY_NUMBER.items())))),
        ("a.json", json.dumps({label: number for number, label in BY_NUMBER.items()})),
        ("config.json", json.dumps({"label2id": {"x": 0}, "id2label": BY_NUMBER, "size": 3})),
        ("a.json", json.dumps({n: [f"n0144076{n}", label] for n, label in BY_NUMBER.items()})),
        ("a.txt", repr(BY_NUMBER).replace(", ", ",\n ")),
        ("a.txt", json.dumps(PETS, indent=1)),
        ("data.yaml", "train: ../train  # images\nnc: 3\nnames: ['cat', hot dog, 3d printer]"),
        ("metadata.YML", "imgsz:\n- 640\nnames:\n  0: cat\n  2: 3d printer\n  1: hot dog"),
        ("inference.yml", f"PostProcess:\n  name: CTCLabelDecode\n  character_dict: {PETS}"),
    ],
)
def test_the_forms_that_come_with_models(tmp_path, name, text):
    assert read(tmp_path, name, text) == PETS


def test_yaml_labels_stay_as_written(tmp_path):
    labels = ["no", "on", "007", "1.10", "null", "12:30"]
    assert read(tmp_path, "data.yaml", f"names: [{', '.join(labels)}]") == labels


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "id,name\n0,cat\n1,dog", "line 1 is not a number and a name"),
        ("a.csv", ",cat\n1,dog\n2,cow", "line 1 is not a number and a name"),
        ("a.txt", "0 cat\n1 dog\n1 cow", "lines 2 and 3 of a.txt both name class 1"),
        ("a.json", '{"0": "cat", "0": "dog"}', "two entries for '0'"),
        ("a.json", '{"1": "cat", "01": "dog"}', "two entries for 1"),
        ("a.json", '{"0": "cat", "-1": "dog"}', "'-1' in place of a class number"),
        ("a.json", '{"0": ["cat", "Katze"]}', "label 0 of a.json is"),
        ("a.json", "{}", "holds no labels"),
        ("a.yaml", "names:\n  0: cat\n  0: dog", "two entries for '0'"),
        ("a.yaml", "nc: 3\nnames: [cat, dog]", "nc = '3', but 2 names"),
        ("a.yaml", "names: coco.names", "under the key names"),
        ("a.yaml", "names:\n\t0: cat", "not valid YAML: line 2"),
    ],
)
def test_what_stays_ambiguous_is_named(tmp_path, name, text, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, name, text)
