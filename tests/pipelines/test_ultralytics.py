"""Each stand-in for an Ultralytics export gives its stored results, from `init` alone.

This file also runs under qemu, where onnx and OpenCV are not installed.
"""

from functools import cache

import pytest

from lodserve_server import load_pipeline
from support.detect import PHOTOS
from support.ultralytics import compare, init, stored

TASKS = [
    "classify",
    "detect",
    "end_to_end",
    "nms_inside",
    "obb",
    "pose",
    "segment",
]


@pytest.fixture(scope="module")
def export(workloads, tmp_path_factory):
    @cache
    def load(task):
        folder = tmp_path_factory.mktemp("pipelines") / task
        assert "not used" not in init(workloads / f"yolo/{task}.onnx", folder)
        return load_pipeline(folder), *stored(workloads, task)

    return load


@pytest.fixture(scope="module")
def photos(workloads):
    return [(workloads / name).read_bytes() for name in PHOTOS]


@pytest.mark.usefixtures("every_isa")
@pytest.mark.parametrize("task", TASKS)
def test_it_gives_the_stored_results_alone_and_batched(export, photos, task):
    pipeline, names, results = export(task)
    batch = pipeline.run({"Image": photos})
    for image, wanted in enumerate(results):
        compare(batch, image, wanted, names)
        compare(pipeline.run({"Image": photos[image]}), 0, wanted, names)


@pytest.mark.parametrize("task", [task for task in TASKS if task != "classify"])
def test_a_request_picks_classes_before_the_best_rows_are_counted(export, photos, task):
    pipeline, names, results = export(task)
    wanted = results[1]
    label = int(wanted["classes"][-1])
    row = wanted["classes"].tolist().index(label)
    out = pipeline.run({"Image": photos[1]}, {"classes": [names[label]], "keep_top_k": 1})
    assert out["Labels"].data.tolist() == [names[label]]
    assert out["Out"].data[0, 1] == pytest.approx(wanted["scores"][row], abs=0.003)
    nothing = pipeline.run({"Image": photos}, {"score_threshold": 1.0})
    assert nothing["Out"].lod[0].tolist() == [0, 0, 0, 0]
