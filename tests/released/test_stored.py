"""What users stored with a release still opens whole. Never edit a release's folder to pass."""

import json
from pathlib import Path

import numpy as np
import pytest

from lodserve_server.cli.tensor_files import load_all
from released import samples

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.mark.parametrize("file", ["tensors.npz", "tensors.json"])
def test_saved_tensors_open_whole(release, file):
    # NaN and the sign of zero compare rightly as text.
    def exactly(tensors):
        return {name: repr(samples.plain(tensor)) for name, tensor in tensors.items()}

    assert exactly(load_all(release / file)) == exactly(samples.tensors())


def test_pipelines_give_the_same_answers(release):
    recorded = json.loads((release / "answers.json").read_text())
    assert set(recorded) == {folder.name for folder in (release / "pipelines").iterdir()}
    current = samples.answers(release / "pipelines")
    for name, outputs in recorded.items():
        for slot, then in outputs.items():
            now = current[name][slot]
            if then["dtype"].startswith("float"):
                np.testing.assert_allclose(
                    now.pop("data"), then.pop("data"), 1e-4, 1e-5, err_msg=f"{name}: {slot}"
                )
            assert now == then, f"{name}: {slot}"
