import json
import urllib.error
import urllib.request

import pytest

from support.server import Server


def test_an_unknown_path_is_a_json_404():
    with Server("--http-port", 0) as server, pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{server.http_url}/nosuch")
    with refusal.value as reply:
        assert (reply.status, json.load(reply)["code"]) == (404, "NOT_FOUND")
