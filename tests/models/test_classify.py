import numpy as np
import pytest
from PIL import Image

from lodserve import InvalidArgumentError


@pytest.fixture(scope="module")
def client(serve):
    return serve("classify")


def photos(workloads, *names):
    return {"Image": [(workloads / f"{name}.jpg").read_bytes() for name in names]}


def test_it_names_the_photos(client, workloads):
    out = client.run("classify", photos(workloads, "chelsea", "coffee"))
    assert out["Labels"].data.shape == (2, 5)
    assert out["Labels"].data[:, 0].tolist() == ["Egyptian cat", "espresso"]
    assert out["Classes"].data[:, 0].tolist() == [285, 967]
    np.testing.assert_allclose(out["Scores"].data[:, 0], [0.9684, 0.9986], atol=2e-3)


def test_every_class_has_the_reference_probability(client, workloads):
    reference = np.load(workloads / "classify_logits.npz")
    # The reference's resizing rounds to whole values, and ours does not: send its very pixels.
    frames = []
    for name in reference["Images"]:
        with Image.open(workloads / f"{name}.jpg") as photo:
            size = [side * 235 // min(photo.size) for side in photo.size]
            frames.append(np.asarray(photo.resize(size, Image.Resampling.BICUBIC)))
    out = client.run("classify", {"Image": frames}, {"k": 1000})
    odds = np.exp(reference["Logits"].astype(np.float64))
    expected = np.take_along_axis(odds / odds.sum(1, keepdims=True), out["Classes"].data, 1)
    np.testing.assert_allclose(out["Scores"].data, expected, rtol=1e-4)


def test_k_has_a_range(client, workloads):
    with pytest.raises(InvalidArgumentError, match=r"k.*1000"):
        client.run("classify", photos(workloads, "coffee"), {"k": 1001})
