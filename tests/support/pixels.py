"""A float64 reference for resizing, and images to try it on."""

import numpy as np

SAMPLINGS = ("bilinear", "antialias", "bicubic")
YUV = ("nv12", "nv21", "i420", "yuyv", "uyvy")
FORMATS = ("rgb", "bgr", "rgba", "bgra", "gray", *YUV)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def frame_of(pixel_format, height, width):
    """Noise in a pixel format."""
    if pixel_format in ("nv12", "nv21", "i420"):
        return noise(height * 3 // 2, width)
    if pixel_format == "gray":
        return noise(height, width)
    return noise(height, width, 2 if pixel_format in YUV else len(pixel_format))


def rgb_of(frame, pixel_format, color_space="bt601"):
    """[height, width, 3] in float64, clamped but not rounded."""
    if pixel_format not in YUV:
        return three_channels(frame)[..., :: -1 if "bgr" in pixel_format else 1].astype(np.float64)
    if frame.ndim == 3:
        y, chroma = np.moveaxis(frame, 2, 0)[:: 1 if pixel_format == "yuyv" else -1]
        u, v = chroma[:, ::2], chroma[:, 1::2]
    else:
        y, chroma = np.split(frame, [len(frame) * 2 // 3])
        planes = chroma.reshape(2, -1) if pixel_format == "i420" else chroma.reshape(-1, 2).T
        u, v = planes.reshape(2, len(chroma), -1).repeat(2, 1)[:: -1 if "21" in pixel_format else 1]
    y, u, v = y / 1, u.repeat(2, 1) - 128.0, v.repeat(2, 1) - 128.0
    if "full" not in color_space:
        y, u, v = np.maximum(y - 16, 0) * 255 / 219, u * 255 / 224, v * 255 / 224
    red, blue = (0.2126, 0.0722) if "709" in color_space else (0.299, 0.114)
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    return (np.stack([y, u, v], axis=2) @ np.linalg.inv(to_yuv).T).clip(0, 255)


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
