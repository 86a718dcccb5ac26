"""deepstack-python, on which Home Assistant's integration is built, unmodified."""

from urllib.parse import urlsplit

import pytest
from deepstack.core import DeepstackException, DeepstackObject, get_objects_summary

from support.detect import install_detect
from support.server import Server

TOKEN = "a-token-of-some-length-0123456789"


@pytest.fixture(scope="module")
def detect(tmp_path_factory, workloads):
    folder = tmp_path_factory.mktemp("pipelines")
    install_detect(folder, workloads)
    (tokens := tmp_path_factory.mktemp("access") / "tokens").write_text(TOKEN)
    with Server("--http-port", 0, "--pipelines", folder, "--token-file", tokens) as server:
        url = urlsplit(server.http_url)

        def detect(photo, api_key=TOKEN, **options):
            client = DeepstackObject(url.hostname, url.port, api_key, timeout=60, **options)
            return client.detect((workloads / photo).read_bytes())

        yield detect


def test_it_finds_the_cat(detect):
    predictions = detect("chelsea.jpg", min_confidence=0.6)
    assert get_objects_summary(predictions) == {"cat": 1}
    assert detect("chelsea.jpg", custom_model="detect", min_confidence=0.6) == predictions


def test_a_low_confidence_gives_what_the_pipeline_would_drop(detect):
    scores = [each["confidence"] for each in detect("coffee.jpg", min_confidence=0.1)]
    assert scores == sorted(scores, reverse=True)
    assert 0.1 <= scores[-1] < 0.45


def test_its_errors(detect):
    with pytest.raises(DeepstackException, match="401"):
        detect("chelsea.jpg", api_key="")
    with pytest.raises(DeepstackException, match="Bad url"):
        detect("chelsea.jpg", custom_model="nosuch")
