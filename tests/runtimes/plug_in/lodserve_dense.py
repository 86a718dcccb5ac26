"""A runtime whose model is one dense layer, saved by numpy.save."""

import numpy as np

from lodserve import InvalidArgumentError
from lodserve_server import Model, ModelPort


class DenseModel(Model):
    suffixes = (".npy",)
    precisions = ("float32", "float16")

    def __init__(self, path, options):
        self.weights = np.load(path).astype(options.precision)
        features, classes = self.weights.shape
        self.inputs = [ModelPort("x", "float32", (-1, features))]
        self.outputs = [ModelPort("y", "float32", (-1, classes))]

    def run(self, feeds, run):
        if not np.isfinite(feeds["x"]).all():
            raise InvalidArgumentError("x must be finite")
        return [(feeds["x"].astype(self.weights.dtype) @ self.weights).astype(np.float32)]
