"""Pages for `read`, and RapidOCR, which is its reference and its peer."""

import difflib
import os
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support.wheels import from_wheel

WORDS = (
    "the a of and with from camera board server picture river window Monday invoice total number "
    "quick yellow garden between measure platform Berlin 2048 17.50 37 paid, sent. before engine"
)


def scanned_page(cache):
    """The file of `skimage.data.page()`."""
    file = cache / "page.png"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            path = from_wheel("scikit-image==0.26.0", "skimage/data/page.png", Path(folder))
            file.write_bytes(path.read_bytes())
    return file


def rendered_page(seed, size=(900, 740), letters=28, words=(3, 9)):
    """A page of this width and height, and its lines."""
    rng, font = random.Random(seed), ImageFont.load_default(letters)
    page, lines = Image.new("RGB", size, (250, 245, 230)), []
    for top in range(letters, size[1] - 2 * letters, 2 * letters):
        line = rng.choices(WORDS.split(), k=rng.randint(*words))
        while font.getlength(" ".join(line)) > size[0] - 2 * letters:
            line.pop()
        lines.append(" ".join(line))
        ImageDraw.Draw(page).text((letters, top), lines[-1], (20, 20, 60), font)
    return page, lines


def rotated(page, degrees):
    return page.convert("RGB").rotate(degrees, Image.Resampling.BICUBIC, True, fillcolor="white")


def rapidocr_models():
    return Path(find_spec("rapidocr").origin).parent / "models"


def rapidocr(threads=1):
    """Gives a function from a Pillow image to RapidOCR's lines and their corners.

    Its direction classifier turns some upright lines of the scanned page over, which it then reads
    as nonsense. `turns=False` gives its right reading of a page that is not upside down.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import rapidocr

    # With a path for each model, it downloads nothing.
    models = rapidocr_models()
    paths = {
        f"{part}.model_path": str(next(models.glob(f"*{part.lower()}*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    options = {
        "EngineConfig.onnxruntime.intra_op_num_threads": threads,
        "Global.log_level": "error",
    }
    engine = rapidocr.RapidOCR(params=paths | options)

    def read(page, turns=True):
        bgr = np.ascontiguousarray(np.asarray(page.convert("RGB"))[..., ::-1])
        result = engine(bgr, use_cls=turns)
        return list(result.txts or ()), result.boxes

    return read


def share_different(lines, reference):
    """The characters to replace, add or drop, as a share of the reference's."""
    ours, theirs = "\n".join(lines), "\n".join(reference)
    edits = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal") / len(theirs)
