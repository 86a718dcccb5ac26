"""What each kind of ncnn layer needs of its inputs' shapes.

ncnn checks none of this: it reads and writes outside its blobs instead.
"""

import math
from collections.abc import Callable

from lodserve_server.runtimes.ncnn_graph import KERNEL_KEYS, Layer, Shape

_SAME_PADDINGS = (-233, -234)
_UNSET = -233
_SEVERAL_OUTPUTS = ("Slice", "SDPA", "RNN", "GRU", "LSTM", "MultiHeadAttention")


def damage(layer: Layer) -> str | None:
    """Says what is wrong with a layer that ncnn would load, but could run on no input."""
    reads, makes = len(layer.inputs), len(layer.outputs)
    if layer.kind == "Slice":
        parts = len(layer.params[2]) + 1 if layer.params.get(2) else len(layer.params.get(0, []))
        if parts < makes:
            return f"has {makes} outputs, but {parts} slices"
    least = {"Input": 0, "MemoryData": 0, "Eltwise": 2, "MatMul": 2, "BinaryOp": 2 - layer.get(1)}
    is_single = layer.kind == "Input" or layer.kind in _CHECKS.keys() - _SEVERAL_OUTPUTS
    if reads < least.get(layer.kind, 1) or (makes > 1 and is_single):
        return f"cannot have {reads} inputs and {makes} outputs"
    return None


def unmet_need(layer: Layer, shapes: list[Shape]) -> str | None:
    """Says what the layer needs, if inputs of these shapes do not give it that."""
    if not all(shapes):
        return "inputs that are not empty"
    check = _CHECKS.get(layer.kind)
    return check(layer, shapes) if check and shapes else None


def _window(sizes: Shape, extents: Shape, paddings: Shape, strides: Shape) -> str | None:
    if min(*extents, *strides) < 1:
        return "a kernel and a stride above 0"
    least = [max(extent - padding, 1) for extent, padding in zip(extents, paddings, strict=True)]
    fits = all(size >= each for size, each in zip(sizes, least, strict=True))
    return None if fits else f"a size of at least {least}"


def _convolution(layer: Layer, shapes: list[Shape]) -> str | None:
    keys, shape = KERNEL_KEYS.get(layer.kind, KERNEL_KEYS["Convolution"]), shapes[0]
    kernel = layer.per_axis(keys, 0)
    dilations, strides = (layer.per_axis(tuple(key + n for key in keys), 1) for n in (1, 2))
    if len(shapes) > 1:  # The weights are an input too.
        kernel = shapes[1][-len(keys) :]
    if layer.kind == "Convolution" and len(shape) == 1 and kernel == (1, 1):
        shape = (*shape, 1, 1)
    if len(shape) != len(keys) + 1 or len(kernel) != len(keys):
        return f"channels and {len(keys)} more axes"
    if len(shapes) == 1 and layer.kind != "Unfold" and shape[0] != layer.channels():
        return f"{layer.channels()} channels"
    if min(dilations) < 1:
        return "a dilation above 0"
    extents = tuple(d * (k - 1) + 1 for d, k in zip(dilations, kernel, strict=True))
    if layer.kind.startswith("De") or layer.get(4) in _SAME_PADDINGS:
        return _window(shape[1:], extents, extents, strides)
    left = layer.get(4)
    top, front = layer.get(14, left), layer.get(24, left)
    paddings = front + layer.get(17, front), top + layer.get(16, top), left + layer.get(15, left)
    return _window(shape[1:], extents, paddings[-len(keys) :], strides)


def _pooling(layer: Layer, shapes: list[Shape]) -> str | None:
    keys, shape = KERNEL_KEYS[layer.kind.replace("Pooling", "Convolution")], shapes[0]
    if layer.get(4) or layer.get(7):  # Global and adaptive pooling take any size.
        return None
    if len(shape) != len(keys) + 1:
        return f"channels and {len(keys)} more axes"
    kernel, strides = layer.per_axis(keys, 0), layer.per_axis(tuple(key + 1 for key in keys), 1)
    left = layer.get(3)
    top, front = layer.get(13, left), layer.get(23, left)
    paddings = front + layer.get(16, front), top + layer.get(15, top), left + layer.get(14, left)
    is_same = layer.get(5) in (2, 3)
    return _window(shape[1:], kernel, kernel if is_same else paddings[-len(keys) :], strides)


def _inner_product(layer: Layer, shapes: list[Shape]) -> str | None:
    count, shape = layer.get(2) // max(layer.get(0), 1), shapes[0]
    fits = math.prod(shape) == count or (len(shape) == 2 and shape[1] == count)
    return None if fits else f"{count} values"


def _gemm(layer: Layer, shapes: list[Shape]) -> str | None:
    given = iter(shapes)
    inner = set()
    for is_constant, axis in ((layer.get(4), layer.get(2) - 1), (layer.get(5), -layer.get(3))):
        shape = (layer.get(9),) * 2 if is_constant else next(given, ())
        if len(shape) not in (2, 3):
            return "matrices"
        inner.add(shape[axis])
    return None if len(inner) == 1 else f"one inner size, not {min(inner)} and {max(inner)}"


def _broadcasts(first: Shape, second: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _mat_mul(layer: Layer, shapes: list[Shape]) -> str | None:
    first, second = shapes[0], shapes[-1]
    inner = second[-1] if layer.get(0) or len(second) == 1 else second[-2]
    fits = first[-1] == inner and _broadcasts(first[:-2], second[:-2])
    return None if fits else "matrices that can be multiplied"


def _binary(layer: Layer, shapes: list[Shape]) -> str | None:
    """The input with fewer axes lines up with the other's first axes, or else with its last."""
    short, long = sorted((shapes[0], shapes[-1]), key=len)
    ones = (1,) * (len(long) - len(short))
    is_inner = len(short) == 1 and short[0] != long[0]
    fits = _broadcasts(ones + short if is_inner else short + ones, long)
    return None if fits else "shapes that broadcast"


def _alike(layer: Layer, shapes: list[Shape]) -> str | None:
    return None if len(set(shapes)) == 1 else "inputs of one shape"


def _has_axis(axis: int, shape: Shape) -> bool:
    return -len(shape) <= axis < len(shape)


def _along_axis(layer: Layer, shapes: list[Shape]) -> str | None:
    return None if _has_axis(layer.get(0), shapes[0]) else f"an axis {layer.get(0)}"


def _concat(layer: Layer, shapes: list[Shape]) -> str | None:
    axis = layer.get(0) % len(shapes[0])
    others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    fits = len(others) == 1 and _has_axis(layer.get(0), shapes[0])
    return None if fits else "inputs that differ only in the axis that it joins"


def _slice(layer: Layer, shapes: list[Shape]) -> str | None:
    if not _has_axis(axis := layer.get(1), shapes[0]):
        return f"an axis {axis}"
    if indices := layer.params.get(2):
        least = int(max(map(abs, indices))) + 1
    else:
        least = int(sum(1 if size == _UNSET else size for size in layer.params.get(0, [])))
    return None if shapes[0][axis] >= least else f"a size of at least {least} to divide"


def _reshape(layer: Layer, shapes: list[Shape]) -> str | None:
    if not layer.params.keys() <= {0, 1, 2, 3, 11, 30, 31}:  # An expression gives the shape.
        return None
    *outer, width = shapes[0]
    height = outer.pop() if outer else 1
    before = {2: outer[0] if outer else 1, 11: math.prod(outer[1:]), 1: height, 0: width}
    sizes = [layer.get(key) or before[key] for key in before if layer.get(key, _UNSET) != _UNSET]
    total, known = math.prod(shapes[0]), math.prod(size for size in sizes if size != -1)
    fits = known > 0 and (total % known == 0 if -1 in sizes else total == known)
    return None if fits else f"values that fill the shape {sizes}"


def _per_channel(count_key: int, *, any_if: tuple[int, ...] = ()) -> "_Check":
    def check(layer: Layer, shapes: list[Shape]) -> str | None:
        count = layer.get(count_key)
        if len(shapes) > 1:  # The factors are an input too.
            count = math.prod(shapes[1])
        return None if count in (shapes[0][0], *any_if) else f"{count} channels"

    return check


def _layer_norm(layer: Layer, shapes: list[Shape]) -> str | None:
    count, shape = layer.get(0), shapes[0]
    fits = not layer.get(2, 1) or count in (math.prod(shape[n:]) for n in range(len(shape)))
    return None if fits else f"{count} values in its last axes"


def _shuffle(layer: Layer, shapes: list[Shape]) -> str | None:
    groups = layer.get(0, 1) ** (2 if layer.kind == "PixelShuffle" else 1)
    fits = groups > 0 and len(shapes[0]) > 2 and shapes[0][0] % groups == 0
    return None if fits else f"channels that divide by {groups}"


def _recurrent(layer: Layer, shapes: list[Shape]) -> str | None:
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[layer.kind] * (2 if layer.get(2) == 2 else 1)
    count = layer.get(1) // max(gates * layer.get(3, layer.get(0)), 1)
    return None if shapes[0][-1] == count else f"rows of {count} values"


def _attention(layer: Layer, shapes: list[Shape]) -> str | None:
    count = layer.get(2) // max(layer.get(0), 1)
    if shapes[0][-1] != count:
        return f"rows of {count} values"
    if layer.get(7):  # A cache of keys and values follows the other inputs.
        return None
    query, *others = shapes[:-1] if layer.get(5) and len(shapes) > 1 else shapes
    key, value = (others[0], others[-1]) if others else (query, query)
    widths = layer.get(3, layer.get(0)), layer.get(4, layer.get(0))
    if (key[-1], value[-1]) != widths or key[:-1] != value[:-1]:
        return f"as many keys of {widths[0]} values as values of {widths[1]}"
    mask = (*query[-2:-1], *key[-2:-1])
    return f"a mask of {list(mask)}" if layer.get(5) and shapes[-1][-2:] != mask else None


def _padding(layer: Layer, shapes: list[Shape]) -> str | None:
    if layer.get(6) not in (0, shapes[0][0]):
        return f"{layer.get(6)} channels"
    if layer.get(4) != 2:  # Only reflection reads further than the edge.
        return None
    least = max(layer.get(0), layer.get(1)) + 1, max(layer.get(2), layer.get(3)) + 1
    return _window((1, *shapes[0])[-2:], least, (0, 0), (1, 1))


def _offsets(layer: Layer, rank: int, depth_key: int) -> list[int]:
    return [layer.get(key) for key in ((2, depth_key, 1, 0) if rank == 4 else (2, 1, 0)[-rank:])]


def _crop(layer: Layer, shapes: list[Shape]) -> str | None:
    shape, starts = shapes[0], layer.params.get(9)
    if 19 in layer.params or layer.get(0) == _UNSET:  # An expression or an input gives the range.
        return None
    if starts:
        axes = layer.params.get(11) or range(len(starts))
        for axis, start, end in zip(map(int, axes), starts, layer.params.get(10, []), strict=False):
            size = shape[axis] if _has_axis(axis, shape) else 0
            first = 0 if start == _UNSET else int(start)
            if first < -size or not range(size)[first : None if end in (0, _UNSET) else int(end)]:
                return f"values from {first} on in axis {axis}"
        return None
    # A second input has the shape of the result, whose channels may stay as they are.
    kept = shapes[1] if len(shapes) > 1 else ()
    kept = (1,) * (len(shape) - len(kept)) + kept
    ends = [sum(pair) for pair in zip(_offsets(layer, len(shape), 13), kept, strict=False)]
    fits = len(kept) == len(shape) and all(a <= b for a, b in zip(ends, shape, strict=True))
    return None if fits else f"a size of at least {ends}"


def _copy_to(layer: Layer, shapes: list[Shape]) -> str | None:
    whole, part = shapes[0], shapes[-1]
    offsets = _offsets(layer, len(whole), 13)
    if starts := layer.params.get(9):
        axes = [int(axis) % len(whole) for axis in layer.params.get(11) or range(len(starts))]
        given = {a: int(s) for a, s in zip(axes, starts, strict=False) if s != _UNSET}
        offsets = [given.get(axis, 0) % size for axis, size in enumerate(whole)]
    sizes = zip(offsets, part, whole, strict=True)
    fits = len(part) == len(whole) and all(at + size <= most for at, size, most in sizes)
    return None if fits or part == whole else "a part that fits into the whole"


def _interp(layer: Layer, shapes: list[Shape]) -> str | None:
    resized = shapes[0][1:][-2:]
    is_bicubic = layer.get(0) == 3
    return "a size of at least 4" if is_bicubic and min(resized, default=4) < 4 else None


def _grid_sample(layer: Layer, shapes: list[Shape]) -> str | None:
    values, grid = shapes[0], shapes[-1]
    fits = len(values) == len(grid) > 2 and grid[0 if layer.get(3) else -1] == len(values) - 1
    return None if fits else "a grid with a coordinate for each axis"


def _dot_product_attention(layer: Layer, shapes: list[Shape]) -> str | None:
    if len(shapes) < 3 or any(len(shape) != 3 for shape in shapes[:3]):
        return "queries, keys and values with heads"
    query, key, value = shapes[:3]
    fits = query[2] == key[2] and key[:2] == value[:2] and query[0] % key[0] == 0
    if layer.get(5) and not layer.get(7):
        fits = fits and shapes[-1][-2:] == (query[1], key[1])
    return None if fits else "queries, keys, values and a mask that match"


_Check = Callable[[Layer, list[Shape]], str | None]
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(KERNEL_KEYS, _convolution),
    **dict.fromkeys(("Pooling", "Pooling1D", "Pooling3D"), _pooling),
    **dict.fromkeys(("LayerNorm", "RMSNorm"), _layer_norm),
    **dict.fromkeys(("ShuffleChannel", "PixelShuffle"), _shuffle),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("BatchNorm", "Scale", "Bias"), _per_channel(0)),
    "InstanceNorm": _per_channel(0, any_if=(0,)),
    "PReLU": _per_channel(0, any_if=(1,)),
    "GroupNorm": _per_channel(1),
    "InnerProduct": _inner_product,
    "Gemm": _gemm,
    "MatMul": _mat_mul,
    "BinaryOp": _binary,
    "Eltwise": _alike,
    **dict.fromkeys(("Softmax", "CumulativeSum", "GLU"), _along_axis),
    "Normalize": _per_channel(3, any_if=(1,)),
    "Unfold": _convolution,
    "Crop": _crop,
    "Interp": _interp,
    "GridSample": _grid_sample,
    "SDPA": _dot_product_attention,
    "CopyTo": _copy_to,
    "Concat": _concat,
    "Slice": _slice,
    "Reshape": _reshape,
    "MultiHeadAttention": _attention,
    "Padding": _padding,
}
