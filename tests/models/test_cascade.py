"""The expected names are model-labelled."""

import numpy as np
import pytest
from PIL import Image

BLANK = np.zeros((64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def client(serve):
    return serve("cascade")


def test_each_object_of_a_batch_is_named(client, workloads):
    cat, coffee = ((workloads / f"{name}.jpg").read_bytes() for name in ("chelsea", "coffee"))
    files = [np.frombuffer(file, np.uint8) for file in (cat, coffee)]
    out = client.run("cascade", {"Image": [files[0], BLANK, files[1]]})
    assert out["Labels"].data[:2].tolist() == ["cat", "cup"]
    assert out["CropLabels"].data[:2, 0].tolist() == ["Egyptian cat", "espresso"]
    assert out["CropClasses"].data[:2, 0].tolist() == [285, 967]
    for name in ("Out", "Labels", "CropLabels", "CropScores", "CropClasses"):
        assert [level.tolist() for level in out[name].lod] == [[0, 1, 1, 5]]
    alone = client.run("cascade", {"Image": coffee})["CropScores"].data
    np.testing.assert_allclose(out["CropScores"].data[1:], alone, atol=1e-4)


def test_no_objects_give_no_rows(client):
    for images, offsets in [(BLANK, [0, 0]), ([], [0])]:
        labels = client.run("cascade", {"Image": images}, {"k": 3})["CropLabels"]
        assert (labels.data.shape, labels.lod[0].tolist()) == ((0, 3), offsets)


def test_a_bgr_frame_gives_what_its_picture_gives(client, workloads):
    with Image.open(workloads / "chelsea.jpg") as photo:
        rgb = np.asarray(photo)
    got = client.run("cascade", {"Image": rgb[..., ::-1]}, {"pixel_format": "bgr"})
    want = client.run("cascade", {"Image": rgb})
    np.testing.assert_array_equal(got["CropScores"].data, want["CropScores"].data)
