"""Recognises a file that no runtime of ours can run as it is, and says what to do with it."""

import re
from contextlib import suppress
from pathlib import Path

_SIGNATURE_BYTES = 256
# An ONNX file starts with its small IR version, and then with the tag of one of its next fields.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]|.{4}ORTM", re.S)
# The formats that run, by their suffix.
_RUNNABLE = {
    ".tflite": (rb".{4}TFL3", "a LiteRT model"),
    ".param": (rb"7767517\s", "an ncnn model"),
    ".xml": (rb"(<\?xml[^>]*>\s*)?<net\s", "an OpenVINO model"),
    # The first block of a program has the index 0 and the parent -1.
    ".pdmodel": (rb"\x0a.{1,5}\x08\x00\x10\xff{9}\x01", "a Paddle model"),
}
# Each suffix of a weights file has those of the models that may lie beside it.
WEIGHTS = {".bin": (".xml", ".param"), ".pdiparams": (".pdmodel", ".json")}

_PIR = (
    "it is in Paddle 3's format, which only Paddle reads. After `pip install paddlepaddle "
    "paddle2onnx packaging setuptools`, convert it with `paddle2onnx --model_dir . "
    "--model_filename {name} --params_filename {stem}.pdiparams --save_file model.onnx "
    "--optimize_tool None`. If it ends in an NMS, first cut that off with the script under "
    "'Paddle models' in docs/models.md"
)
_PYTORCH = (
    "it is a PyTorch file. Export the model with `torch.onnx.export`, or one of Ultralytics with "
    "`yolo export model={name} format=onnx`, and use the .onnx file"
)
_KERAS = (
    "it is a Keras file. Convert the loaded model with `tf.lite.TFLiteConverter.from_keras_model`, "
    "and use the .tflite file"
)
_COMPILED = (
    "it is compiled for {}. Use the {} file that it was made from, or install a package that adds "
    "a runtime for it"
)
_BY_SIGNATURE = {
    rb'\{\s*"base_code"': _PIR,
    rb"version https://git-lfs": "it is a Git LFS pointer. Fetch the model with `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "it is a web page. Download the raw file instead",
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": _PYTORCH,
    rb"\x89HDF": _KERAS,
}
_BY_SUFFIX = {
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".safetensors": (
        "it holds weights without a graph. Export a model of Hugging Face with `optimum-cli export "
        "onnx --model FOLDER OUT`, or another with `torch.onnx.export`, and use the .onnx file"
    ),
    ".pdparams": (
        "it holds Paddle's weights without a graph. Export the model with `paddle.jit.save` or its "
        "toolkit's export_model.py, as under 'Paddle models' in docs/models.md"
    ),
    ".h5": _KERAS,
    ".keras": _KERAS,
    ".pb": (
        "it is a TensorFlow graph. Convert it with `python -m tf2onnx.convert`, giving "
        "--saved-model FOLDER or --graphdef {name}, and use the .onnx file"
    ),
    ".engine": (
        "it is a TensorRT engine. Use the .onnx file that it was built from, with "
        'providers = ["TensorrtExecutionProvider"]'
    ),
    ".rknn": _COMPILED.format("Rockchip's NPU", ".onnx"),
    ".hef": _COMPILED.format("Hailo's NPU", ".onnx"),
    ".nb": _COMPILED.format("Paddle Lite", ".pdmodel"),
    ".mnn": _COMPILED.format("MNN", ".onnx"),
}


def is_onnx(path: Path) -> bool:
    return bool(_ONNX.match(_start(path)))


def is_paddle_3(path: Path) -> bool:
    return _by_signature(_start(path)) == _PIR


def models_of(weights: Path) -> list[Path]:
    """The models beside a weights file that have its name."""
    suffixes = () if is_onnx(weights) else WEIGHTS.get(weights.suffix.lower(), ())
    return [model for suffix in suffixes if (model := weights.with_suffix(suffix)).is_file()]


def why_wrong(path: Path) -> str | None:
    """Explains a failed load, if the kind of file is its cause. ONNX runs under any name."""
    start, suffix = _start(path), path.suffix.lower()
    if _ONNX.match(start):
        return None
    for right, (signature, kind) in _RUNNABLE.items():
        if re.match(signature, start, re.S):
            return None if suffix == right else f"it is {kind}, so its name must end in {right}"
    if reason := _by_signature(start) or _BY_SUFFIX.get(suffix):
        return reason.format(name=path.name, stem=path.stem)
    if models := models_of(path):
        return f"it holds only the weights. Give {models[0].name} as the model"
    if suffix in WEIGHTS:
        kinds = " or ".join(WEIGHTS[suffix])
        return f"it seems to hold only weights. Put its {kinds} file beside it, and give that"
    return None


def _by_signature(start: bytes) -> str | None:
    return next((why for sign, why in _BY_SIGNATURE.items() if re.match(sign, start, re.S)), None)


def _start(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_SIGNATURE_BYTES)
    return b""
