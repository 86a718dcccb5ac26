import json
from pathlib import Path

import cv2
import numpy as np
import plain_detect
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        cv2.setNumThreads(1)
        parameters = json.loads(arguments["model_config"])["parameters"]
        folder, threads = (parameters[key]["string_value"] for key in ("folder", "threads"))
        self.model = plain_detect.open_model(Path(folder, "model.onnx"), int(threads))
        self.with_opencv = Path(folder).name == "opencv"
        self.labels = np.array(Path(folder, "labels.txt").read_bytes().splitlines(), object)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        image = triton.get_input_tensor_by_name(request, "Image").as_numpy()
        if image.dtype == np.uint8:
            rows = plain_detect.detect_frame(self.model, image, "rgb")
        elif self.with_opencv:
            rows = plain_detect.detect_with_opencv(self.model, image[0])
        else:
            rows = plain_detect.detect(self.model, image[0])
        labels = self.labels[rows[:, 0].astype(int)]
        outputs = [triton.Tensor("Out", rows), triton.Tensor("Labels", labels)]
        return triton.InferenceResponse(outputs)
