"""Rotated boxes in plain NumPy: references in float64, and benchmark peers in float32."""

import numpy as np

SIGNS = np.float32([[1, 1], [1, -1], [-1, -1], [-1, 1]])


def corners(boxes):
    """From `[K, 5]` to `[K, 4, 2]`."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    axes = np.stack([cos, sin, -sin, cos], 1).reshape(-1, 2, 2) * boxes[:, 2:4, None] / 2
    return boxes[:, None, :2] + SIGNS @ axes


def hulls(points):
    return np.concatenate([points.min(1), points.max(1)], 1)


def probabilistic_ious(boxes, i=np.s_[:, None], j=np.s_[:]):
    """1 minus the Hellinger distance between boxes `i` and `j`. By default, for every pair."""
    x, y, width, height, angle = boxes.T
    cos, sin, along, across = np.cos(angle), np.sin(angle), width**2 / 12, height**2 / 12
    own = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    xx, yy, xy = (v[i] + v[j] for v in (*own, (along - across) * cos * sin))
    dx, dy, determinant = x[i] - x[j], y[i] - y[j], xx * yy - xy * xy
    root = width * height / 6
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * determinant)
    coefficient = np.exp(-np.minimum(apart, 50)) * np.sqrt(root[i] * root[j] / determinant)
    return 1 - np.sqrt(np.maximum(1 - coefficient, 0))


def polygon_ious(boxes):
    """For every pair, by clipping one polygon at each edge of the other."""
    points, areas = corners(boxes), boxes[:, 2] * boxes[:, 3]
    low, high = points.min(1), points.max(1)
    near = ((low[:, None] < high) & (low < high[:, None])).all(2)
    polygons = (points @ [1, 1j]).tolist()
    shared = np.diag(areas)
    for i, j in np.argwhere(np.triu(near, 1)):
        shared[i, j] = shared[j, i] = _shared_area(polygons[i], polygons[j])
    return shared / (areas[:, None] + areas - shared)


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _cross(a, b):
    return (a.conjugate() * b).imag


def _shared_area(polygon, window):
    for start, end in _edges(window):
        clipped = []
        for p, q in _edges(polygon):
            depth_p, depth_q = _cross(p - start, end - start), _cross(q - start, end - start)
            if depth_p >= 0:
                clipped.append(p)
            if depth_p * depth_q < 0:
                clipped.append(p + (q - p) * depth_p / (depth_p - depth_q))
        polygon = clipped
    return abs(sum(_cross(p, q) for p, q in _edges(polygon))) / 2


def scattered(rng, *shape, extent=40):
    low, high = [0, 0, 4, 4, -4], [extent, extent, 30, 15, 4]
    return rng.uniform(low, high, (*shape, 5)).astype(np.float32)
