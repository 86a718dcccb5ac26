"""`result.detections()`, and the JSON form of what it gives."""

import asyncio
import json

import numpy as np
import pytest

from lodserve import AsyncClient, Detections, FrameResult, InvalidArgumentError, Result, Tensor
from lodserve_proto.detections import detections_json

LOD = [[0, 3, 3, 4]]
ROWS = [[2, 0.5, 0, 0, 1, 1], [1, 0.8, 1, 0, 4, 2], [2, 0.5, 2, 2, 3, 3], [0, 0.6, 0, 0, 2, 1]]
RUNS = [[0, 0, 1], [0, 1, 4], [1, 0, 1], [1, 2, 4], [0, 0, 2]]


def everything(**changes):
    outputs = {
        "Out": Tensor(np.float32(ROWS), LOD),
        "Labels": Tensor(["cup", "cat", "cup", "person"], LOD),
        "Keypoints": Tensor(np.arange(24, dtype=np.float32).reshape(4, 2, 3), LOD),
        "Corners": Tensor(np.arange(32, dtype=np.float32).reshape(4, 4, 2), LOD),
        "TrackIds": Tensor([7, -1, 9, 1], LOD),
        "Masks": Tensor(np.int32(RUNS), [*LOD, [0, 1, 4, 4, 5]]),
        "SourceSize": Tensor(np.int32([[3, 4], [5, 5], [1, 2]])),
    }
    return Result({slot: t for slot, t in (outputs | changes).items() if t is not None})


def test_every_array_is_best_first_and_ties_keep_their_order():
    result = everything()
    first, empty, last = result.detections()
    assert [len(first), len(empty), len(last)] == [3, 0, 1]
    assert (first.rows.tolist(), last.rows.tolist()) == ([1, 0, 2], [3])
    assert first.labels.tolist() == ["cat", "cup", "cup"]
    assert (first.classes.dtype, first.classes.tolist()) == (np.int64, [1, 2, 2])
    assert first.scores.tolist() == pytest.approx([0.8, 0.5, 0.5])
    assert first.boxes.tolist() == [[1, 0, 4, 2], [0, 0, 1, 1], [2, 2, 3, 3]]
    assert first.track_ids.tolist() == [-1, 7, 9]
    assert np.array_equal(first.keypoints, result["Keypoints"].data[[1, 0, 2]])
    assert np.array_equal(last.corners, result["Corners"].data[3:])
    assert result.detections(sort=False)[0].labels.tolist() == ["cup", "cat", "cup"]
    assert repr(first) == (
        "<Detections: 2 'cup', 1 'cat'; with keypoints, corners, masks, track_ids>"
    )


def test_masks_have_each_images_size():
    first, empty, last = everything().detections()
    assert first.masks.dtype == bool
    assert first.masks.astype(int).tolist() == [
        [[0, 1, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0]],
        [[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
        [[0, 0, 0, 0]] * 3,
    ]
    assert (empty.masks.shape, empty.boxes.shape) == ((0, 5, 5), (0, 4))
    assert last.masks.tolist() == [[[True, True]]]


def test_labels_fall_back_to_text_and_then_to_class_numbers():
    text = Tensor(["a", "b", "c", "d"], LOD)
    assert everything(Text=text).detections()[2].labels.tolist() == ["person"]
    assert everything(Text=text, Labels=None).detections()[2].labels.tolist() == ["d"]
    bare = Result(Out=everything()["Out"]).detections()[0]
    assert bare.labels.tolist() == ["class 1", "class 2", "class 2"]
    assert (bare.keypoints, bare.corners, bare.masks, bare.track_ids) == (None,) * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"Out": None}, "left Out out"),
        ({"Out": Tensor(np.zeros((1, 9), np.float32))}, r"\[K, 6\], but it is float32 \[1, 9\]"),
        ({"Labels": Tensor(["one"])}, r"Labels to be strings of shape \[4\]"),
        ({"Masks": Tensor(np.int32(RUNS))}, "a sequence of runs for each"),
        ({"SourceSize": None}, "masks need the output SourceSize"),
        ({"SourceSize": Tensor([[3, 3]] * 3)}, "outside its image of 3x3"),
    ],
)
def test_what_is_missing_or_misshapen_is_named(changes, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        everything(**changes).detections()[0].masks  # noqa: B018


def test_a_frame_without_outputs_says_why():
    frame = FrameResult(4)
    frame.dropped = True
    with pytest.raises(KeyError, match="frame 4 was dropped"):
        frame.detections()
    frame.error = InvalidArgumentError("its own")
    with pytest.raises(InvalidArgumentError, match="its own"):
        frame.detections()


def test_json_is_short_and_never_holds_nan():
    rows = np.float32([*ROWS[:3], [np.nan, 0.6, 0, np.inf, np.nan, 1]])
    _, empty, last = everything(Out=Tensor(rows, LOD)).detections()
    assert detections_json(empty) == []
    assert json.loads(json.dumps(detections_json(last), allow_nan=False)) == [
        {
            "label": "person",
            "class": -1,
            "score": 0.6,
            "box": [0, None, None, 1],
            "keypoints": [[18, 19, 20], [21, 22, 23]],
            "corners": [[24, 25], [26, 27], [28, 29], [30, 31]],
            "track_id": 1,
            "mask": {"size": [1, 2], "runs": [[0, 0, 2]]},
        }
    ]


def test_calls_and_streams_of_both_clients_have_detections(server, client):
    inputs = {"BBoxes": [[[0.0, 0, 4, 4]]], "Scores": [[[0.0], [0.5]]]}
    attrs = {"score_threshold": 0.1, "nms_top_k": 9, "keep_top_k": 9}

    async def run():
        async with AsyncClient(server.address) as other:
            streamed = [each async for each in other.stream("matrix_nms", [inputs], attrs)]
            return [await other.run("matrix_nms", inputs, attrs), *streamed]

    results = [
        client.run("matrix_nms", inputs, attrs),
        *client.stream("matrix_nms", [inputs], attrs),
    ]
    for result in [*results, *asyncio.run(run())]:
        [found] = result.detections()
        assert isinstance(found, Detections)
        assert (found.boxes.tolist(), found.classes.tolist()) == ([[0, 0, 4, 4]], [1])
