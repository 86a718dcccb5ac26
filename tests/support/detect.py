"""The ready-made `detect` pipeline, with its model in place."""

import shutil
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "deploy/pipelines/detect"
PHOTOS = ("astronaut.jpg", "chelsea.jpg", "coffee.jpg")


def install_detect(pipelines, workloads):
    """Puts it in the folder `pipelines`, and returns its own folder."""
    folder = shutil.copytree(FOLDER, pipelines / "detect")
    shutil.copyfile(workloads / "FastestDet.onnx", folder / "model.onnx")
    return folder
