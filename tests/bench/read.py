"""`read` through a real server, beside RapidOCR in this process, on the same models."""

import io
import tempfile
import timeit
import tomllib
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError

from bench import data, peers, pipelines
from bench.gaps import Unavailable
from bench.row import OURS, Disagreement, best_times
from bench.tables import figure, ratio
from lodserve import Client
from support.server import Server

TITLE = "A PNG in, lines out: milliseconds a call, one thread, ours over loopback"
HEADINGS = ["work", OURS, "RapidOCR", "RapidOCR / ours", "outside our models", "text different"]
NAMES = ["read, scanned page", "read, scanned page at 15 degrees", "read, 30 rendered lines"]


def measure(wanted, rounds):
    if not any(map(wanted, NAMES)):
        return
    data.need("rapidocr")
    from PIL import Image

    from support import pages

    try:
        scanned = Image.open(pages.scanned_page(data.CACHE))
    except CalledProcessError as error:
        raise Unavailable("pip cannot download scikit-image, which has the page") from error
    peers._load("cv2").setNumThreads(1)
    theirs, lines = pages.rapidocr(threads=1), []
    with tempfile.TemporaryDirectory() as name:
        loads = [scanned, pages.rotated(scanned, 15), pages.rendered_page(0, (960, 1270), 20)[0]]
        root = Path(name, "pipelines")
        folder = pipelines.fetch("read", root, "--model", pages.rapidocr_models())
        steps = tomllib.loads((folder / "pipeline.toml").read_text())["steps"]
        models = [step for step in steps if "model" in steps[step]]
        with Server("--pipelines", root) as server, Client(server.address) as client:
            for work, page in zip(NAMES, loads, strict=True):
                if not wanted(work):
                    continue
                page.save(file := io.BytesIO(), "PNG")
                ours = partial(client.run, "read", {"Image": file.getvalue()})
                share = pages.share_different(ours()["Text"].data, theirs(page, turns=False)[0])
                if share > 0.01:
                    raise Disagreement(f"{work}: {share:.1%} of the characters differ")
                sides = [(OURS, ours), ("peer", lambda file=file: theirs(Image.open(file)))]
                a, b = (time / 1000 for time in best_times(sides, -(-rounds // 3)).values())
                outside = outside_models(server, ours, models)
                lines.append(
                    [work, figure(a), figure(b), ratio(b / a), f"{outside:.1%}", f"{share:.1%}"]
                )
    yield TITLE, HEADINGS, lines


def outside_models(server, call, models):
    """The share of a call, as its client times it, that no model step takes."""

    def inside():
        name = "lodserve_step_duration_seconds_sum"
        return sum(server.metric(name, step=step) for step in models)

    before = inside()
    seconds = timeit.timeit(call, number=3)
    return 1 - (inside() - before) / seconds
