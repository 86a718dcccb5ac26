"""Inputs: real model outputs from LODSERVE_TEST_DATA where it is set, else seeded stand-ins."""

import os
from pathlib import Path

import numpy as np

FOLDER = os.environ.get("LODSERVE_TEST_DATA")


def rng():
    return np.random.default_rng(0)


def normal(*shape, scale=3.0):
    return rng().standard_normal(shape, np.float32) * np.float32(scale)


def workload(file, *, otherwise):
    """The arrays of a workload by key, or `otherwise()`; and a word that says which."""
    if not FOLDER:
        return otherwise(), "seeded"
    with np.load(Path(FOLDER) / f"{file}.npz", allow_pickle=False) as arrays:
        return dict(arrays), "real"
