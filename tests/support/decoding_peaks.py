"""Prints, as JSON, the measured and the reserved peak of decoding each file that is named.

Run it in a process of its own: it forks for each measurement, and must have no other threads.
"""

import ctypes
import json
import os
import re
import sys
from pathlib import Path

from lodserve_server.pipelines.image_decoding import EncodedImage
from lodserve_server.pipelines.memory import Reservation


def status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(path, at_least):
    data, memory = path.read_bytes(), Reservation()
    EncodedImage(data, "it")  # This imports the format's decoder.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, code = status("VmRSS"), status("RssFile")
    pixels, size = EncodedImage(data, "it", memory).decode(at_least, rgbx=bool(at_least))
    # The decoder's code is paged in as it runs, but is no working memory.
    peak = status("VmHWM") - before - (status("RssFile") - code)
    return {
        "file": path.name,
        "file_size": len(data),
        "at_least": at_least,
        "pixels": size[0] * size[1],
        "measured": peak,
        "reserved": memory.peak,
        "kept": pixels.nbytes,
        "held": memory.held,
    }


if __name__ == "__main__":
    for name in sys.argv[1:]:
        is_jpeg = name.endswith(".jpg")
        for size in [None, (9999, 9999), (64, 64)] if is_jpeg else [(64, 64)]:
            if os.fork() == 0:
                print(json.dumps(measure(Path(name), size)), flush=True)
                os._exit(0)
            if os.wait()[1]:
                sys.exit(f"{name} failed")
