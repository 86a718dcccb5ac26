"""`read`, beside RapidOCR on a scanned page, and on pages whose text is known."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from lodserve import Client, TooLargeError
from support.memory import peak_resident
from support.pages import rapidocr, rendered_page, rotated, scanned_page, share_different
from support.server import Server


@pytest.fixture(scope="module")
def client(serve):
    return serve("read")


@pytest.fixture(scope="module")
def reference():
    return rapidocr()


@pytest.fixture(scope="module")
def page(cache):
    return Image.open(scanned_page(cache))


def read(client, *pages, **attrs):
    return client.run("read", {"Image": [np.asarray(page) for page in pages]}, attrs)


@pytest.mark.parametrize("degrees", [0, 15, -15])
def test_the_scanned_page_reads_as_in_rapidocr(client, reference, page, degrees):
    lines, corners = reference(rotated(page, degrees), turns=False)
    out = read(client, rotated(page, degrees))
    assert share_different(out["Text"].data, lines) <= 0.01
    np.testing.assert_allclose(out["Corners"].data, corners, atol=2)
    low, high = out["Corners"].data.min(axis=1), out["Corners"].data.max(axis=1)
    hulls = np.column_stack([np.zeros(len(lines)), out["Confidence"].data, low, high])
    np.testing.assert_array_equal(out["Out"].data, hulls)


def test_the_scanned_page_reads_the_same_upside_down(client, reference, page):
    lines, corners = reference(page, turns=False)
    out = read(client, rotated(page, 180))
    assert share_different(out["Text"].data, lines) <= 0.01
    np.testing.assert_allclose(page.size - out["Corners"].data, corners, atol=8)


@pytest.mark.parametrize(
    ("seed", "size", "letters", "degrees"),
    [
        (1, (900, 740), 28, 0),
        (2, (500, 260), 16, 30),
        (3, (600, 400), 22, 170),
        (4, (600, 400), 24, 90),
        (5, (600, 400), 24, 270),
        (6, (1200, 100), 30, 0),
    ],
)
def test_a_rendered_page_gives_its_lines(client, seed, size, letters, degrees):
    page, lines = rendered_page(seed, size, letters)
    assert share_different(read(client, rotated(page, degrees))["Text"].data, lines) <= 0.01


def test_a_page_of_small_print_is_within_the_limits(client):
    """The recogniser's scores for all of these lines would be past --max-output-size."""
    page, lines = rendered_page(11, (736, 1500), 12, words=(20, 20))
    assert share_different(read(client, page)["Text"].data, lines) <= 0.01


def test_an_upside_down_line_on_an_upright_page_is_read(client):
    page, lines = rendered_page(7, (600, 400), 24)
    label, (text,) = rendered_page(8, (600, 80), 24)
    both = np.vstack([np.asarray(page), np.asarray(rotated(label, 180))])
    assert read(client, both)["Text"].data.tolist() == [*lines, text]


@pytest.mark.parametrize("shape", [(300, 400), (1, 1, 3), (2, 5000), (0, 8, 8, 3)])
def test_a_blank_page_has_no_lines(client, shape):
    out = read(client, np.full(shape, 255, np.uint8))
    shapes = [out[name].data.shape for name in ("Out", "Corners", "Text", "Confidence")]
    assert shapes == [(0, 6), (0, 4, 2), (0,), (0,)]
    assert out["Text"].lod[0].tolist() == ([0, 0] if shape[0] else [0])


def test_a_batch_of_different_sizes_gives_what_each_page_does_alone(client, page):
    pages = [page, np.zeros((1, 1, 3), np.uint8), rendered_page(9, (300, 360), 20)[0]]
    together = read(client, *pages)
    for at, each in enumerate(pages):
        for name, alone in read(client, each).items():
            np.testing.assert_array_equal(together[name].sequences()[at], alone.data)


def test_a_request_sets_the_least_confidence(client, page):
    every = read(client, page, max_size=[480, 960])
    least = float(np.median(every["Confidence"].data))
    sure = read(client, page, max_size=[480, 960], min_confidence=least)["Text"].data.tolist()
    assert sure == every["Text"].data[every["Confidence"].data >= least].tolist()
    assert 0 < len(sure) < len(every["Text"].data)


def test_too_many_pages_are_refused(client):
    with pytest.raises(TooLargeError, match="limit of 64 images"):
        read(client, np.zeros((65, 1, 1, 3), np.uint8))


def test_a_photo_of_12_megapixels_fits_in_a_gigabyte(fetched, tmp_path, request):
    folder = shutil.copytree(fetched("read"), tmp_path / "read")
    shutil.copy(request.config.rootpath / "deploy/pipelines/read/pipeline.toml", folder)
    page, lines = rendered_page(10, (4000, 3000), 110)
    page.rotate(3, Image.Resampling.BILINEAR, fillcolor="grey").save(file := io.BytesIO(), "JPEG")
    with Server("--pipelines", tmp_path) as server, Client(server.address) as client:
        out = client.run("read", {"Image": file.getvalue()}, timeout=120)
        assert share_different(out["Text"].data, lines) <= 0.01
        assert peak_resident(server.process.pid) < 1 << 30
