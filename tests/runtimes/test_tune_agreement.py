import numpy as np
import pytest

from lodserve_proto.tensor import Tensor
from lodserve_server.cli.tuning.agreement import Judge
from lodserve_server.cli.tuning.results import Result, read_result
from lodserve_server.pipelines.proving import load_and_prove
from support.pipelines import RESOURCES, write_pipeline

CAT, DOG = [15, 0.9, 0, 0, 100, 100], [16, 0.8, 200, 0, 300, 100]
FAINT = [3, 0.51, 400, 0, 500, 100]


def worst(wanted, found):
    return Judge([wanted]).compare([wanted], [found])[0]


def arrays(data):
    return Result({"Out": Tensor(data)})


def boxes(*rows, **others):
    lod = [[0, len(rows)]]
    outputs = {name: Tensor(data, lod) for name, data in others.items()}
    return Result({"Out": Tensor(np.float32(rows).reshape(-1, 6), lod), **outputs}, threshold=0.5)


@pytest.mark.parametrize(
    ("wanted", "found", "value"),
    [
        ([CAT, DOG], [DOG, CAT], 1),
        ([CAT, FAINT], [CAT], 1),
        ([CAT], [CAT, FAINT], 1),
        ([CAT, DOG], [CAT], 1 / 2),
        ([CAT], [CAT, CAT], 1 / 2),
        ([CAT], [], 0),
        ([CAT], [[16, *CAT[1:]]], 0),
        ([CAT], [[15, 0.9, 0, 0, 100, 68]], 0.8),
        ([CAT], [[15, 0.6, *CAT[2:]]], 0.75),
        ([CAT], [[15, 0.9, np.nan, 0, 100, 100]], 0),
    ],
)
def test_boxes_are_matched_by_class_and_overlap(wanted, found, value):
    assert worst(boxes(*wanted), boxes(*found))[1:3] == ("boxes", pytest.approx(value))


def test_outputs_with_a_row_for_each_box_are_compared_through_the_match():
    points = np.float32([[[10, 20]], [[250, 60]], [[450, 5]]])
    wanted = boxes(
        CAT, DOG, FAINT, Labels=["cat", "dog", "car"], Keypoints=points, TrackIds=[1, 2, 3]
    )
    others = {"Labels": ["dog", "cat"], "TrackIds": [7, 8]}
    assert worst(wanted, boxes(DOG, CAT, Keypoints=points[[1, 0]], **others)).value == 1
    swapped = worst(wanted, boxes(DOG, CAT, Keypoints=points[:2], **others))
    assert (swapped.output, swapped.passes) == ("Keypoints", False)


def test_masks_are_compared_through_the_match():
    def segmented(rows, *masks):
        result = boxes(*rows)
        lod = [[0, len(rows)], np.cumsum([0, *map(len, masks)])]
        result.outputs["Masks"] = Tensor(np.concatenate(masks, dtype=np.int32), lod)
        return result

    cat, dog = [[0, 0, 10], [0, 20, 30], [1, 0, 20]], [[0, 200, 210]]
    wanted = segmented([CAT, DOG], cat, dog)
    assert worst(wanted, segmented([DOG, CAT], dog, cat)).value == 1
    # The cats share 5 + 5 of 40 + 20 + 10 - 10 pixels.
    moved = worst(wanted, segmented([CAT, DOG], [[0, 5, 25], [2, 0, 10]], dog))
    assert moved[:3] == ("Masks", "masks", pytest.approx((10 / 60 / 0.85 + 1) / 2))


def test_the_threshold_of_an_end_to_end_head_is_known(tmp_path):
    text = """
    inputs.X = { type = "float32", shape = [-1, 6] }
    steps.rows = { op = "filter_detections", X = "X", min_score = 0.5 }
    outputs.Out = "rows"
    """
    pipeline = load_and_prove(write_pipeline(tmp_path, text), RESOURCES)
    wanted, found = (
        read_result(pipeline, pipeline.signature.check({"X": Tensor(np.float32(rows))}, {}))
        for rows in ([CAT, FAINT], [CAT])
    )
    assert worst(wanted, found).passes


def test_a_count_of_boxes_does_not_make_a_faint_box_decide():
    wanted, found = boxes(CAT, FAINT), boxes(CAT)
    wanted.outputs["RoisNum"], found.outputs["RoisNum"] = Tensor([2]), Tensor([1])
    assert worst(wanted, found).passes


def test_an_images_size_is_no_row_of_its_only_box():
    wanted, found = boxes(CAT), boxes(CAT, FAINT)
    wanted.outputs["SourceSize"] = found.outputs["SourceSize"] = Tensor([[480, 640]])
    assert worst(wanted, found).passes


def test_a_sample_without_a_clear_box_proves_nothing():
    results = [boxes(), boxes(FAINT), boxes(CAT)]
    assert list(map(Judge(results).finds_something, results)) == [False, False, True]


@pytest.mark.parametrize(
    ("scores", "passes"), [([0.41, 0.4, 0.1], True), ([0.7, 0.2, 0.1], False)], ids=["tie", "clear"]
)
def test_the_top_class_may_change_only_in_a_near_tie(scores, passes):
    wanted, found = (
        Result({}, {"best": (Tensor([classes]), Tensor([scores]))})
        for classes in ([1, 2, 3], [2, 1, 9])
    )
    assert worst(wanted, found).passes == passes


CLASSIFIER = """
[inputs]
X = { type = "float32", shape = [-1, 4] }
[steps]
best = { op = "top_k", X = "X", k = 3 }
names = { labels = "labels.txt", input = "best.Indices" }
[outputs]
Labels = "names"
Scores = "best.Out"
Classes = "best.Indices"
"""


def test_a_classifier_may_reorder_its_unlikely_classes(tmp_path):
    folder = write_pipeline(tmp_path, CLASSIFIER, labels_txt="ant\nbee\ncat\ndog\n")
    pipeline = load_and_prove(folder, RESOURCES)
    wanted, reordered, wrong = (
        read_result(pipeline, pipeline.signature.check({"X": Tensor(np.float32([row]))}, {}))
        for row in ([0.94, 0.03, 0.02, 0.01], [0.94, 0.01, 0.02, 0.03], [0.03, 0.94, 0.02, 0.01])
    )
    assert worst(wanted, reordered).passes
    assert worst(wanted, wrong)[1:3] == ("top class", pytest.approx(0.03 / 0.94, abs=1e-6))


def test_a_scale_or_a_shift_fails_although_the_cosine_is_high():
    depth = np.random.default_rng(0).normal(100, 10, (4, 64))
    assert worst(arrays(depth), arrays(depth + 0.01)).passes
    for wrong in (depth * 1.1, depth + 3, np.full_like(depth, 100), depth * np.nan, depth[:2]):
        assert not worst(arrays(depth), arrays(wrong)).passes


def test_what_all_embeddings_share_does_not_count():
    def units(own):
        return arrays((10 + own) / np.linalg.norm(10 + own, axis=1, keepdims=True))

    own, noise = np.random.default_rng(0).normal(size=(2, 20, 64))
    assert worst(units(own), units(own + noise / 50))[1:3] == ("cosine", pytest.approx(1, abs=0.01))
    assert not worst(units(own), units(noise)).passes


def test_text_is_compared_by_character_and_integers_exactly():
    assert worst(arrays(["0123456789"]), arrays(["012456789"]))[1:3] == ("characters", 0.9)
    assert worst(arrays([100, 200, 300, 400]), arrays([100, 200, 300, 401]))[1:3] == ("exact", 0.75)


def test_one_least_agreement_replaces_every_default():
    wanted, found = [arrays(["0123456789"])], [arrays(["012456789"])]
    assert not Judge(wanted).compare(wanted, found)[0].passes
    assert Judge(wanted, 0.9).compare(wanted, found)[0].passes
