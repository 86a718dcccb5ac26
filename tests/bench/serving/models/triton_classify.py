import io
import json
from pathlib import Path

import numpy as np
import plain_detect
import triton_python_backend_utils as triton
from PIL import Image
from plain_softmax import softmax

SIDE, SHORT_SIDE, BEST = 224, 235, 5
MEAN = np.float32([0.485, 0.456, 0.406])[:, None, None] * 255
SCALE = 1 / (np.float32([0.229, 0.224, 0.225])[:, None, None] * 255)


def prepare(jpeg):
    """Decodes at a reduced size where it can, and resizes only the middle that the model sees."""
    image = Image.open(io.BytesIO(jpeg))
    image.draft("RGB", (SHORT_SIDE, SHORT_SIDE))
    half = min(image.size) * SIDE / SHORT_SIDE / 2
    x, y = image.width / 2, image.height / 2
    box = x - half, y - half, x + half, y + half
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, box))
    return ((np.ascontiguousarray(pixels.transpose(2, 0, 1)) - MEAN) * SCALE)[None]


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        folder, threads = (parameters[key]["string_value"] for key in ("folder", "threads"))
        self.model = plain_detect.open_model(Path(folder, "model.onnx"), int(threads))
        self.input = self.model.get_inputs()[0].name
        labels = json.loads(Path(folder, "labels.json").read_bytes())
        self.labels = np.array([label.encode() for label in labels], object)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        jpeg = triton.get_input_tensor_by_name(request, "Image").as_numpy()[0]
        scores = softmax(self.model.run(None, {self.input: prepare(jpeg)})[0])
        best = np.argsort(-scores)[:, :BEST].copy()
        outputs = {"Labels": self.labels[best], "Scores": scores[0, best], "Classes": best}
        return triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])
