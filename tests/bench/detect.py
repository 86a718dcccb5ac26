"""`detect` through a real server, beside a plain script, and beside the decode and model alone."""

import io
import re
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import lodserve_kernels
from bench import data, peers
from bench.row import OURS, Disagreement, best_times
from lodserve import Client
from support.detect import PHOTOS, install_detect
from support.server import Server

SCRIPT = "plain script"
FLOOR = "decode + model"
# A name, a photo, and the size that it is enlarged to.
LOADS = [
    *((f"detect, {photo}", photo, None) for photo in PHOTOS),
    ("detect, coffee.jpg at 1920x1280", "coffee.jpg", (1920, 1280)),
]
THREADS = ("throughput", "latency")


def can_run():
    return data.FOLDER and find_spec("onnxruntime") and find_spec("PIL")


def measure(loads, rounds):
    """Each load under each `threads` setting. The other sides get as many threads as we do."""
    from bench import plain_detect

    workloads = Path(data.FOLDER)
    paddle = find_spec("paddle") and peers._load("paddle")
    with tempfile.TemporaryDirectory() as name:
        for threads in THREADS:
            folder = install_detect(Path(name), workloads).rename(Path(name, threads))
            file = folder / "pipeline.toml"
            rest = re.sub("(?m)^threads.*", "", file.read_text())
            file.write_text(f'threads = "{threads}"\n{rest}')
        env = {"LODSERVE_ISA": lodserve_kernels.isa.current()}
        with Server("--pipelines", name, env=env) as server, Client(server.address) as client:
            classes = [worker.core_class for worker in client.status().workers]
            for threads, count in zip(THREADS, (1, classes.count(min(classes))), strict=True):
                model = plain_detect.open_model(workloads / "FastestDet.onnx", count)
                for load, photo, size in loads:
                    jpeg = enlarged((workloads / photo).read_bytes(), size)
                    batch = plain_detect.prepare(plain_detect.decode(jpeg)[0])

                    def floor(jpeg=jpeg, model=model, batch=batch):
                        plain_detect.decode(jpeg)
                        plain_detect.infer(model, batch)

                    sides = {OURS: partial(client.run, threads, {"Image": jpeg}), FLOOR: floor}
                    if paddle:
                        sides[SCRIPT] = partial(plain_detect.detect, model, jpeg, paddle)
                        compare(load, sides[OURS]()["Out"].data, sides[SCRIPT]())
                    times = best_times(sides.items(), rounds)
                    yield {"name": load, "threads": f"{threads}, {count}", "microseconds": times}


def enlarged(jpeg, size):
    if not size:
        return jpeg
    file = io.BytesIO()
    peers._load("PIL.Image").open(io.BytesIO(jpeg)).resize(size).save(file, "JPEG", quality=90)
    return file.getvalue()


def compare(name, ours, theirs):
    """Pillow cuts resized pixels to whole values, which moves scores and boxes a little."""
    pixels = 0.01 * ours[:, 2:].max()
    if ours.shape != theirs.shape or (abs(ours - theirs) > [0, 0.02, *[pixels] * 4]).any():
        raise Disagreement(f"{name}: the script finds\n{theirs}\nand we find\n{ours}")
