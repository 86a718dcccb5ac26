"""The pipelines of the serving rows, and the Triton models that do the same work."""

from bench import data, machine, pipelines


def _tensor(name, kind, *dims):
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims}


_FILE, _FRAME = [_tensor("Image", "STRING", 1)], [_tensor("Image", "UINT8", -1, -1, 3)]
_BOXES = [_tensor("Out", "FP32", -1, 6), _tensor("Labels", "STRING", -1)]
_CLASSES = [
    _tensor(name, kind, 1, 5)
    for name, kind in {"Labels": "STRING", "Scores": "FP32", "Classes": "INT64"}.items()
]
# Each target's source file and tensors. Frames need their own, as a Triton input has one type.
TRITON = {
    "throughput": ("triton_detect.py", {"input": _FILE, "output": _BOXES}),
    "latency": ("triton_detect.py", {"input": _FILE, "output": _BOXES}),
    "opencv": ("triton_detect.py", {"input": _FILE, "output": _BOXES}),
    "frame": ("triton_detect.py", {"input": _FRAME, "output": _BOXES}),
    "classify": ("triton_classify.py", {"input": _FILE, "output": _CLASSES}),
}


def install(folder):
    """Makes the target of the folder's name. It may give a sentence for the reader of its rows."""
    if folder.name != "classify":
        return pipelines.detect(folder, "latency" if folder.name == "latency" else "throughput")
    data.workloads()  # Without the photos, the download would be wasted.
    data.need("onnx", "tomlkit")
    pipelines.downloaded(folder)
    winner = pipelines.tune(folder)
    return (
        f"For `classify`, `lodserve tune` chose {winner['name']}, at {winner['ratio']:.2f} of the "
        "original's time. Triton runs the original file, and both use one thread. "
        f"The CPU's VNNI or dot-product instructions: {machine.int8_instructions()}."
    )
