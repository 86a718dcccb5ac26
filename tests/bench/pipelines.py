"""The ready-made pipelines, with their models in place."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import data
from bench.gaps import Unavailable
from support.detect import PHOTOS, install_detect
from support.server import LODSERVE

READY_MADE = Path(__file__).parents[2] / "deploy/pipelines"


def detect(folder, threads="throughput"):
    with tempfile.TemporaryDirectory() as name:
        shutil.move(install_detect(Path(name), data.workloads()), folder)
    set_threads(folder, threads)


def set_threads(folder, threads):
    file = folder / "pipeline.toml"
    file.write_text(f'threads = "{threads}"\n' + re.sub("(?m)^threads.*", "", file.read_text()))


def fetch(name, into, *flags):
    command = [sys.executable, READY_MADE / "fetch.py", name, "--into", into, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(done.stderr.strip().splitlines()[-1])
    return into / name


def downloaded(folder):
    """The pipeline of the folder's name. Its model is downloaded once."""
    cached = data.CACHE / "bench" / folder.name
    if not cached.exists():
        fetch(folder.name, cached.parent)
    shutil.copytree(cached, folder)
    # The cached pipeline.toml may be older than the checkout's.
    shutil.copy(READY_MADE / folder.name / "pipeline.toml", folder)


def tune(folder):
    """Runs `lodserve tune --write` on 24 crops of the photos, and gives the winner's entry."""
    from PIL import Image, ImageOps

    with tempfile.TemporaryDirectory() as samples:
        for photo in PHOTOS:
            with Image.open(data.workloads() / photo) as image:
                for border in range(0, 40, 5):
                    ImageOps.crop(image, border).save(f"{samples}/{border}{photo}", quality=90)
        command = [*LODSERVE, "tune", folder, "--input", f"Image={samples}", "--write", "--json"]
        [step] = json.loads(subprocess.check_output(command))["steps"]
    return next(each for each in step["candidates"] if each["name"] == step["winner"])
