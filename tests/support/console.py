"""Pipelines and photos for the console's tests. They need no model."""

import numpy as np

from support.images import encoded
from support.pipelines import write_pipeline

DESKTOP = {"width": 1366, "height": 900}
PHONE = {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=alert(1)><b>red</b>"
# Left, top, right and bottom, in a photo of 320 x 240.
RED, GREEN = (20, 40, 120, 100), (180, 120, 300, 220)

_STEPS = f"""
    import numpy as np
    from lodserve import InvalidArgumentError, Tensor

    def find(images, threshold):
        pixels = images[0].data.astype(int)
        rows, labels, masks = [], [], []
        for channel, label, score in [(0, {MARKUP!r}, 0.9), (1, "green", 0.6)]:
            ys, xs = np.nonzero(2 * pixels[..., channel] - pixels.sum(-1) > 60)
            if len(ys) and score > threshold:
                rows.append([channel, score, xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
                labels.append(label)
                masks.append([[y, xs.min(), xs.max() + 1] for y in np.unique(ys)])
        out = np.array(rows, np.float32).reshape(-1, 6)
        points = np.ones((len(out), 17, 3), np.float32)
        points[..., :2] = np.linspace(out[:, 2:4], out[:, 4:], 17, axis=1)
        middles = (out[:, 2:4] + out[:, 4:]) / 2
        corners = out[:, [[2, 3], [4, 3], [4, 5], [2, 5]]]
        corners[:, ::2, 0], corners[:, 1::2, 1] = middles[:, :1], middles[:, 1:]
        runs = np.array(sum(masks, []), np.int32).reshape(-1, 3)
        return dict(
            Out=Tensor(out, [[0, len(out)]]),
            Labels=np.array(labels, object),
            Masks=Tensor.from_lengths(runs, list(map(len, masks))),
            Keypoints=points,
            Corners=corners,
        )

    def rank(images, question):
        labels = np.array([[*question.data, "second"]], object)
        return labels, np.array([[0.75, 0.25]], np.float32)

    def echo(texts, **attrs):
        if "refuse" in texts.data:
            raise InvalidArgumentError({MARKUP!r})
        return texts, np.array([repr(sorted(attrs.items()))], object)
"""
_FINDER = f"""
    doc = "{MARKUP}"
    inputs.Image = {{ type = "image", reduce = false }}
    attrs.threshold = {{ default = 0.5, doc = "{MARKUP}" }}

    [steps.find]
    python = "steps.py:find"
    inputs = {{ images = "Image" }}
    attrs = {{ threshold = "$threshold" }}
    outputs = ["Out", "Labels", "Masks", "Keypoints", "Corners"]

    [steps.track]
    track = "find"

    [outputs]
    Out = "find"
"""
_OUTPUTS = {
    "boxes": {"Labels": "find.Labels"},
    "lines": {"Text": "find.Labels", "Corners": "find.Corners"},
    "shapes": {name: f"find.{name}" for name in ("Labels", "Masks", "Keypoints", "Corners")},
    "tracks": {"Labels": "find.Labels", "TrackIds": "track", "Frame": "track.Frame"},
}
_RANK = """
    inputs = { Image = "image", Question = "string" }
    outputs = { Labels = "rank.Labels", Scores = "rank.Scores" }

    [steps.rank]
    python = "steps.py:rank"
    inputs = { images = "Image", question = "Question" }
    outputs = ["Labels", "Scores"]
"""
_ECHO = """
    inputs.Texts = { type = "string", lod_levels = 1 }
    outputs = { Out = "echo.Out", Attrs = "echo.Attrs" }

    [attrs]
    count = { default = 2, minimum = 1, maximum = 9 }
    loud = false
    mode = { default = "a", choices = ["a", "b"] }
    sizes = [1, 2]
    word = "plain"

    [steps.echo]
    python = "steps.py:echo"
    inputs = { texts = "Texts" }
    attrs = { count = "$count", loud = "$loud", mode = "$mode", sizes = "$sizes", word = "$word" }
    outputs = ["Out", "Attrs"]
"""


_LARGE = """
    inputs.X = { type = "float32", shape = [5000] }
    steps.best = { op = "arg_max", X = "X", axis = 0 }
    outputs.Out = "best"
"""


def write_pipelines(root):
    write_pipeline(root / "large", _LARGE)
    for name, outputs in _OUTPUTS.items():
        more = "".join(f'    {slot} = "{source}"\n' for slot, source in outputs.items())
        write_pipeline(root / name, _FINDER + more, steps_py=_STEPS)
    write_pipeline(root / "rank", _RANK, steps_py=_STEPS)
    write_pipeline(root / "echo", _ECHO, steps_py=_STEPS)
    write_pipeline(root / "wrong", _ECHO, steps_py=f"raise ValueError({MARKUP!r})")
    return root


def photo(kind="PNG", orientation=None, name="photo.png"):
    """A red and a green rectangle on grey, in the form that Playwright uploads."""
    pixels = np.full((240, 320, 3), 128, np.uint8)
    for (left, top, right, bottom), colour in [(RED, (255, 0, 0)), (GREEN, (0, 255, 0))]:
        pixels[top:bottom, left:right] = colour
    content = encoded(pixels, kind, orientation=orientation)
    return {"name": name, "mimeType": f"image/{kind.lower()}", "buffer": content}


def upload(page, file):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a photo").click()
    chooser.value.set_files(file)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
