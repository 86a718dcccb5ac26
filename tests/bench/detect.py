"""`detect` through a real server, beside a plain script, and beside the decode and model alone."""

import tempfile
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import lodserve_kernels
from bench import data, peers, pipelines
from bench.row import OURS, Disagreement
from bench.tables import milliseconds, print_table, ratio
from bench.turns import median_seconds, timed
from lodserve import Client
from support.server import Server

SCRIPT, FLOOR = "script", "decode + model"
INSIDE, BARE = "inside the server", "bare loop"
# A name, and the size that the photo is enlarged to.
PHOTOS = {"detect, 600x400": None, "detect, 1920x1280": (1920, 1280)}
MODEL = "detect, the model alone"
THREADS = ("throughput", "latency")


def measure(wanted, rounds):
    """Each row under each `threads` setting. The other sides get as many threads as we do."""
    if not (names := list(filter(wanted, [*PHOTOS, MODEL]))):
        return None
    results = []
    with serving() as (server, client):
        from bench import plain_detect

        classes = [worker.core_class for worker in client.status().workers]
        for target, count in zip(THREADS, (1, classes.count(min(classes))), strict=True):
            model = plain_detect.open_model(data.workloads() / "FastestDet.onnx", count)
            for name in names:
                jpeg = data.jpeg(size=PHOTOS.get(name))
                sides = _checked_sides(name, server, client, target, model, jpeg)
                seconds = median_seconds(sides, rounds)
                results.append({"name": name, "threads": f"{target}, {count}", "seconds": seconds})
    return results


def _checked_sides(name, server, client, target, model, jpeg):
    from bench import plain_detect

    ours = partial(client.run, target, {"Image": jpeg})
    paddle = find_spec("paddle") and peers._load("paddle")
    script = partial(plain_detect.detect, model, jpeg, paddle)
    bare = partial(plain_detect.infer, model, plain_detect.prepare(plain_detect.decode(jpeg)[0]))
    compare(name, ours()["Out"].data, script())

    def floor():
        plain_detect.decode(jpeg)
        bare()

    def inside(calls):
        metric = "lodserve_step_duration_seconds_sum"
        before = server.metric(metric, target=target, step="model")
        timed(ours)(calls)
        if not (seconds := server.metric(metric, target=target, step="model") - before):
            raise Disagreement(f"{metric} does not count the model's time")
        return seconds

    if name == MODEL:
        return {INSIDE: inside, BARE: timed(bare)}
    return {OURS: timed(ours), SCRIPT: timed(script), FLOOR: timed(floor)}


def show(results):
    photos, models = [], []
    for result in results:
        seconds = result["seconds"]
        line = [result["name"], result["threads"], *map(milliseconds, seconds.values())]
        if result["name"] == MODEL:
            models.append([*line, ratio(seconds[INSIDE] / seconds[BARE])])
        else:
            ours, script, floor = seconds.values()
            photos.append([*line, ratio(script / ours), ratio(ours / floor)])
    if photos:
        print("A JPEG in, detections out: median milliseconds a call, ours through `Client`.")
        ratios = ["speed-up over the script", f"multiple of {FLOOR}"]
        print_table(["work", "`threads`", OURS, SCRIPT, FLOOR, *ratios], photos)
    if models:
        print("The model's median milliseconds, by the server's own metric and in a bare loop.")
        print_table(["work", "`threads`", INSIDE, BARE, "multiple of the loop"], models)


@contextmanager
def serving(*flags):
    """A server and its client. Each `threads` setting of `detect` is a target of that name."""
    with tempfile.TemporaryDirectory() as name:
        for threads in THREADS:
            pipelines.detect(Path(name, threads), threads)
        env = {"LODSERVE_ISA": lodserve_kernels.isa.current()}
        with (
            Server("--pipelines", name, *flags, env=env) as server,
            Client(server.address) as client,
        ):
            yield server, client


def compare(name, ours, theirs):
    """Pillow cuts resized pixels to whole values, which moves scores and boxes a little."""
    pixels = 0.01 * ours[:, 2:].max()
    if ours.shape != theirs.shape or (abs(ours - theirs) > [0, 0.02, *[pixels] * 4]).any():
        raise Disagreement(f"{name}: the script finds\n{theirs}\nand we find\n{ours}")
