"""A 1080p frame to `detect`: raw beside its JPEG, and in shared memory beside an OpenCV script."""

from contextlib import ExitStack
from functools import partial

import numpy as np

from bench import data, detect, peers
from bench.tables import milliseconds, print_table, ratio
from bench.turns import median_seconds, timed

JPEG, SCRIPT = "the same frame as JPEG", "an OpenCV script"
# A name, the frame's pixel format, and what it is set against.
ROWS = {
    "1080p frame, raw over TCP": ("rgb", JPEG),
    "1080p frame, BGR in shared memory": ("bgr", SCRIPT),
    "1080p frame, NV12 in shared memory": ("nv12", SCRIPT),
}


def measure(wanted, rounds):
    if not (names := list(filter(wanted, ROWS))):
        return None
    data.need("cv2")
    peers._load("cv2").setNumThreads(1)
    results = []
    with detect.serving("--shared-memory") as (_, client):
        for name in names:
            with ExitStack() as stack:
                ours, theirs = _checked_calls(name, client, stack)
                seconds = median_seconds({"ours": timed(ours), "theirs": timed(theirs)}, rounds)
            speedup = seconds["theirs"] / seconds["ours"]
            results.append(
                {"name": name, "against": ROWS[name][1], "seconds": seconds, "speedup": speedup}
            )
    return results


def _checked_calls(name, client, stack):
    from bench import plain_detect

    pixel_format, against = ROWS[name]
    model = plain_detect.open_model(data.workloads() / "FastestDet.onnx", 1)
    sent = frame = _converted(data.frame(), pixel_format)
    if against == SCRIPT:
        sent = stack.enter_context(client.shared_array(frame.shape, np.uint8))
        sent[:] = frame
    ours = partial(client.run, "throughput", {"Image": sent}, {"pixel_format": pixel_format})
    script = partial(plain_detect.detect_frame, model, frame, pixel_format)
    detect.compare(name, ours()["Out"].data, script())
    if against == SCRIPT:
        return ours, script
    jpeg = data.jpeg(size=data.FULL_HD)
    encoded = partial(client.run, "throughput", {"Image": jpeg})
    detect.compare(JPEG, encoded()["Out"].data, plain_detect.detect(model, jpeg))
    return ours, encoded


def _converted(rgb, pixel_format):
    if pixel_format == "nv12":
        cv2 = peers._load("cv2")
        planes = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        chroma = planes[len(rgb) :]
        chroma[:] = chroma.reshape(2, -1).T.reshape(chroma.shape)
        return planes
    return rgb[..., ::-1].copy() if pixel_format == "bgr" else rgb


def show(results):
    print("A frame to `detect` through `Client`: median milliseconds a call, one model thread.")
    print_table(
        ["work", "against", "its time", "lodserve", "speed-up"],
        [
            [
                result["name"],
                result["against"],
                *(milliseconds(result["seconds"][side]) for side in ("theirs", "ours")),
                ratio(result["speedup"]),
            ]
            for result in results
        ],
    )
