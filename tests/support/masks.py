"""Float64 references for masks and class maps, which compute every source pixel."""

from itertools import pairwise

import numpy as np


def letterbox(source, input_size):
    """The row of Transform for a source's (height, width)."""
    source, input_size = np.array(source), np.array(input_size)
    resized = np.maximum(np.round(source * min(input_size / source)), 1)
    return [*(resized / source)[::-1], *((input_size - resized) // 2)[::-1], *source[::-1]]


def to_source(cells, transform, input_size):
    """Resizes `[..., h, w]` bilinearly to the source, without the padding."""
    transform, grid = np.float64(transform), np.array(cells.shape[-2:])
    scales, offsets, source = transform.reshape(3, 2)[:, ::-1]
    starts, extents = offsets * grid / input_size, source * scales * grid / input_size
    down, across = map(_weights, source.astype(int), grid, starts, extents)
    return np.einsum("yh,...hx->...yx", down, np.einsum("...hw,xw->...hx", cells, across))


def _weights(pixels, cells, start, extent):
    first, last = max(np.floor(start + 1e-3), 0), min(np.floor(start + extent - 1e-3), cells - 1)
    places = (start + (np.arange(pixels) + 0.5) * extent / pixels - 0.5).clip(first, last)
    return np.maximum(1 - abs(places[:, None] - np.arange(cells)), 0)


def runs_of(mask):
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    return np.int32(np.column_stack([rows[::2], columns[::2], columns[1::2]]))


def bitmaps(masks, image, size):
    """One image's masks, as bool `[K, height, width]`."""
    by_image, by_box = masks.lod
    offsets = by_box[by_image[image] : by_image[image + 1] + 1]
    result = np.zeros((len(offsets) - 1, *size), bool)
    for mask, (begin, end) in zip(result, pairwise(offsets), strict=True):
        for y, start, stop in masks.data[begin:end].tolist():
            mask[y, start:stop] = True
    return result
