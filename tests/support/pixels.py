"""A float64 reference for resizing, and images to try it on."""

import numpy as np

SAMPLINGS = ("bilinear", "antialias", "bicubic")


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def three_channels(image):
    image = np.atleast_3d(image)
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]


def resized(image, height, width, sampling):
    """[height, width, 3] in pixel values."""
    pixels = three_channels(image).astype(np.float64).transpose(2, 0, 1)
    across = (pixels @ _weights(pixels.shape[2], width, sampling).T).clip(0, 255)
    return (_weights(pixels.shape[1], height, sampling) @ across).clip(0, 255).transpose(1, 2, 0)


def _weights(size, count, sampling):
    centres = (np.arange(count)[:, None] + 0.5) * size / count - 0.5
    if sampling == "bilinear":
        return np.maximum(0, 1 - abs(np.arange(size) - centres.clip(0, size - 1)))
    x = abs(np.arange(size) - centres) / max(1, size / count)
    if sampling == "antialias":
        weights = np.maximum(0, 1 - x)
    else:
        near, far = np.polyval([1.5, -2.5, 0, 1], x), np.polyval([-0.5, 2.5, -4, 2], x)
        weights = np.select([x < 1, x < 2], [near, far])
    return weights / weights.sum(axis=1, keepdims=True)
