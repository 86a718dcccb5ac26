import json
import shutil

import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

from lodserve_server.cli import main
from lodserve_server.cli.tuning import candidates
from support.pipelines import load


def test_resnet_passes_in_int8_and_the_tuned_folder_still_names_a_cat(
    fetched, workloads, tmp_path, monkeypatch
):
    monkeypatch.setattr(candidates, "is_installed", lambda name: name == "onnxruntime")
    folder, photos = shutil.copytree(fetched("classify"), tmp_path / "classify"), tmp_path / "in"
    photos.mkdir()
    for name in ("astronaut", "chelsea", "coffee"):
        for border in range(0, 40, 10):
            with Image.open(workloads / f"{name}.jpg") as photo:
                ImageOps.crop(photo, border).save(photos / f"{name}{border}.png")
    cat = {"Image": [(workloads / "chelsea.jpg").read_bytes()]}
    before = load(folder)(cat)

    words = ["tune", str(folder), "--input", f"Image={photos}", "--write", "--json"]
    report = json.loads(CliRunner(catch_exceptions=False).invoke(main, words).stdout)
    rows = {each["name"]: each for each in report["steps"][0]["candidates"]}
    assert rows["onnxruntime int8"]["passes"]
    after = load(folder)(cat)
    assert after["Classes"].data[0, 0] == before["Classes"].data[0, 0]
    assert after["Scores"].data[0, 0] == pytest.approx(before["Scores"].data[0, 0], abs=0.1)
