"""An operator's example and golden cases, as a careless or broken client sends them.

A call is refused, or gives sound outputs. Sizes and counts are either small or so large that a loop
over one never ends, so wasted work shows as a timeout.
"""

import math
from copy import deepcopy
from functools import partial

import numpy as np

from lodserve_kernels import Tensor, isa
from lodserve_kernels.limits import Limits
from lodserve_kernels.signature import Example
from lodserve_proto.attributes import as_attributes
from lodserve_proto.dtypes import NUMPY_DTYPES, dtype_name
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_proto.lod import checked_lod
from lodserve_proto.tensor import as_tensors
from support.golden import cases_of
from support.memory import guarded, unaligned

MOST_ELEMENTS = 1 << 14
LIMITS = Limits(max_output_size=1 << 20)

SIZES = [0, 0, 1, 1, 2, 3, 4, 5, 7, 17, 33, 67]
HUGE_SIZES = [2**31 - 1, 2**31, 2**32, 2**40, 2**50, 2**58]
INTS = [*SIZES, -1, -1, -2, 1000, *HUGE_SIZES, -(2**31), 2**62, 2**63 - 1, -(2**63)]
FLOATS = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 1e-20, 0.5, 1.0, -1.0, 3.0, 100.0]
FLOATS += [-100.0, 2.0**31, -(2.0**31), 1e19, -1e19, 3e38, -3e38, 1e300]

# For kernels that neither an operator's example nor a golden case reaches.
MORE_EXAMPLES = {
    "crop_corners": [
        Example(
            {
                "Image": np.full((9, 21, channels), 90, np.uint8),
                "Corners": [[[1.0, 2], [20, 0], [21, 9], [0, 8]]],
            },
            {"size": [5, 19], "fit": "center_crop"},
        )
        for channels in (3, 4)
    ],
    "decode_center_boxes": [
        Example({"X": np.full((2, 7, 19), 0.5)}, {"style": "yolov8"}),
        Example({"X": np.full((2, 7, 19), 0.5)}, {"style": "yolov8", "best_class": True}),
    ],
    "filter_detections": [
        Example(
            {"X": np.full((2, 5, 7), 0.5), "Transform": np.ones((2, 6))}, {"min_size": [0.0, 0.0]}
        )
    ],
    "yolo_nms": [Example({"X": np.full((2, 8, 19), 0.5)}, {"extra": 1})],
    "gather_rows": [
        Example({"X": np.ones((2, 3, 5), dtype), "Index": np.int32([7, 0])}, {"axis": 2})
        for dtype in ("uint8", "float16", "float32", "int64")
    ],
    "map_points": [
        Example({"X": np.ones((3, 5, 2)), "Transform": np.ones((1, 6))}, {"add_score": add})
        for add in (False, True)
    ],
    "class_map": [
        Example(
            {"X": np.eye(3, 257)[None, None], "Transform": [[0.5, 0.5, 0, 0, 6, 2]]},
            {"input_size": [1, 3], "layout": "NHWC"},
        )
    ],
    "decode_grid_boxes": [
        Example({"X": np.full((2, 7, 3, 5), 0.5)}, {"style": "fastestdet", "input_size": [48, 80]})
    ],
    "decode_queries": [
        Example(
            {"X": np.full((2, 5, width), 0.75), **boxes}, {"style": style, "input_size": [4, 8]}
        )
        for style, width, boxes in [
            ("sigmoid", 19, {"Boxes": np.ones((2, 5, 4))}),
            ("probabilities", 23, {}),
            ("rows", 6, {}),
        ]
    ],
    "rotated_nms": [
        Example(
            {"X": np.arange(266.0).reshape(shape) % 13},
            {"style": style, "score_threshold": 0.5, "iou": "probabilistic", "method": "fast"},
        )
        for style, shape in [("yolov8", (2, 7, 19)), ("rows", (2, 19, 7))]
    ],
    "text_boxes": [
        Example(
            {"X": np.eye(23, 70, 3)[None, None], "Transform": [[0.5, 0.5, 0, 1, 140, 44]]},
            {"min_side": 1, "min_score": 0.1},
        )
    ],
    "prepare_image": [
        Example({"Image": np.full((9, 21, 3), 90, np.uint8)}, {"size": [5, 19], **form})
        for form in ({"dtype": "uint8"}, {"channels": 1}, {"channels": 1, "dtype": "uint8"})
    ]
    + [
        Example({"Image": np.full(shape, 90, np.uint8)}, {"size": [5, 19], "pixel_format": name})
        for name, shape in [("nv12", (9, 22)), ("i420", (9, 22)), ("uyvy", (5, 22, 2))]
    ],
    "crop_boxes": [
        Example(
            {"Image": np.full((9, 22), 90, np.uint8), "Boxes": [[1.0, 1.0, 22.0, 6.0]]},
            {"size": [5, 7], "margin": 0.1, "pixel_format": "nv21", "sampling": "bicubic"},
        )
    ],
}

# AddressSanitizer sees one byte past a heap block. A guard page also stops a masked vector load.
PLACES = [guarded, guarded, partial(guarded, at_end=False), np.copy, unaligned]


class Request:
    """Each public method spoils it in one way. `tensors` holds (slot, array, LoD) lists."""

    def __init__(self, rng, signature, inputs, attrs):
        self.rng, self.signature, self.attrs = rng, signature, deepcopy(dict(attrs))
        self.tensors = [
            [slot, tensor.data, tensor.lod]
            for slot, value in inputs.items()
            for tensor in (value if isinstance(value, list) else [value])
        ]

    def __str__(self):
        tensors = [(slot, data.dtype.name, data.shape, lod) for slot, data, lod in self.tensors]
        return f"{self.signature.name} {tensors} {self.attrs}"

    def resize(self):
        self._resize(self.rng.choice(SIZES))

    def resize_freely(self):
        self._resize(self.rng.randrange(256) << self.rng.choice([0, 0, 0, 4]))

    def empty_and_inflate(self):
        self._resize(0)
        for _ in range(self.rng.randint(1, 2)):
            self._resize(self.rng.choice(HUGE_SIZES))

    def change_rank(self):
        entry = self.rng.choice(self.tensors)
        shape = entry[1].shape
        self._reshape(entry, self.rng.choice([shape[1:], shape[:-1], (1, *shape), (*shape, 1)]))

    def spoil_values(self):
        entry = self.rng.choice(self.tensors)
        data = entry[1] = entry[1].copy()
        if data.size:
            values = np.array(self.rng.choices(FLOATS if data.dtype.kind == "f" else INTS, k=3))
            for value in values.astype(data.dtype)[: self.rng.randint(1, 3)]:
                start = self.rng.randrange(data.size)
                some = [start, slice(start % 7, None, 7), slice(start, start + 4), slice(None)]
                data.flat[self.rng.choice(some)] = value

    def overwrite_bytes(self):
        entry = self.rng.choice(self.tensors)
        data = entry[1] = entry[1].copy()
        if data.size and data.dtype.kind in "iuf":
            raw = data.reshape(-1).view(np.uint8)[self.rng.randrange(data.size) * data.itemsize :]
            raw[:8] = list(self.rng.randbytes(len(raw[:8])))

    def redraw_values(self):
        entry = self.rng.choice(self.tensors)
        if entry[1].size and entry[1].dtype != object:
            values = np.random.default_rng(self.rng.randrange(256)).random(entry[1].shape)
            values = (values - self.rng.choice([0, 0.5])) * self.rng.choice([1, 4, 100, 1e5])
            entry[1] = np.asarray(values).astype(entry[1].dtype)

    def change_dtype(self):
        entry = self.rng.choice(self.tensors)
        dtype = self.rng.choice([*NUMPY_DTYPES, object])
        if not self._fits(entry[1].shape):
            return
        if dtype is object or entry[1].dtype == object:
            entry[1] = np.full(entry[1].shape, b"text" if dtype is object else 1, dtype)
        else:
            entry[1] = entry[1].astype(dtype)

    def regroup(self):
        entry = self.rng.choice(self.tensors)
        counts = [self.rng.choice(SIZES[:8]) for _ in range(self.rng.randint(0, 3))]
        same = [len(level) - 1 for level in entry[2]]
        entry[2] = self._lod(entry[1].shape, self.rng.choice([counts, same, [1, *same]]))

    def drop_input(self):
        if len(self.tensors) > 1:
            self.tensors.pop(self.rng.randrange(len(self.tensors)))

    def add_input(self):
        slot = self.rng.choice(list(self.signature.inputs))
        self.tensors.append([slot, *self.rng.choice(self.tensors)[1:]])

    def set_attribute(self):
        if not self.signature.attrs:
            return
        attr = self.rng.choice(list(self.signature.attrs.values()))
        values = attr.choices or {int: INTS, float: FLOATS, bool: [False, True]}[attr.kind]
        if attr.kind in (int, float) and not attr.choices and self.rng.random() < 0.3:
            values = [attr.kind(size) for size in range(-8, 120)]
            values += [size / 64 for size in range(128) if attr.kind is float]
        items = list(self.attrs.get(attr.name) or []) if attr.is_list else None
        if items is None:
            self.attrs[attr.name] = self.rng.choice(values)
        elif items and self.rng.random() < 0.7:
            items[self.rng.randrange(len(items))] = self.rng.choice(values)
            self.attrs[attr.name] = items
        else:
            self.attrs[attr.name] = self.rng.choices(values, k=self.rng.randint(0, 4))

    def drop_attribute(self):
        if self.attrs:
            del self.attrs[self.rng.choice(list(self.attrs))]

    def inputs(self):
        inputs = {}
        for slot, data, lod in self.tensors:
            placed = data if data.dtype == object else self.rng.choice(PLACES)(data)
            inputs.setdefault(slot, []).append(Tensor(placed, lod))
        return inputs

    def _resize(self, size):
        """Equal dimensions mostly change together, or few requests would reach a kernel."""
        axes = [(entry, axis) for entry in self.tensors for axis in range(entry[1].ndim)]
        if not axes:
            return
        chosen, chosen_axis = self.rng.choice(axes)
        old, share = chosen[1].shape[chosen_axis], self.rng.choice([0, 0.7, 1, 1])
        for entry, axis in axes:
            shape = entry[1].shape
            is_chosen = entry is chosen and axis == chosen_axis
            if is_chosen or (shape[axis] == old and self.rng.random() < share):
                self._reshape(entry, (*shape[:axis], size, *shape[axis + 1 :]))

    def _reshape(self, entry, shape):
        _, data, lod = entry
        if not self._fits(shape):
            return
        if shape[:1] != data.shape[:1]:
            entry[2] = self._lod(shape, [len(level) - 1 for level in lod])
        fill = data if data.size else np.full(1, b"" if data.dtype == object else 1, data.dtype)
        entry[1] = np.resize(fill, math.prod(shape)).reshape(shape)

    @staticmethod
    def _fits(shape):
        return math.prod(shape) <= MOST_ELEMENTS and math.prod(filter(None, shape)) < 2**60

    def _lod(self, shape, counts):
        if not shape:
            return []
        lod, end = [], shape[0]
        for count in reversed(counts):
            cuts = [self.rng.choice([0, end, self.rng.randint(0, end)]) for _ in range(count - 1)]
            lod.insert(0, [0, *sorted(cuts), end] if count or end else [0])
            end = len(lod[0]) - 1
        return lod


MISTAKES = {
    Request.resize: 4,
    Request.resize_freely: 2,
    Request.empty_and_inflate: 3,
    Request.change_rank: 1,
    Request.spoil_values: 5,
    Request.overwrite_bytes: 1,
    Request.redraw_values: 1,
    Request.change_dtype: 1,
    Request.regroup: 2,
    Request.drop_input: 0.5,
    Request.add_input: 0.5,
    Request.set_attribute: 5,
    Request.drop_attribute: 0.5,
}


def is_small(case):
    tensors = [value for value in case.inputs.values() if isinstance(value, Tensor)]
    return all(tensor.data.size <= MOST_ELEMENTS for tensor in tensors)


def small_cases(operator):
    name, example = operator.signature.name, operator.signature.example
    return [example, *MORE_EXAMPLES.get(name, []), *filter(is_small, cases_of(name))]


def spoiled(rng, operator, case, mistakes):
    request = Request(rng, operator.signature, as_tensors(case.inputs), case.attrs)
    with np.errstate(all="ignore"):
        for _ in range(mistakes):
            rng.choices([*MISTAKES], [*MISTAKES.values()])[0](request)
    return request


def run_over(plan, byte, place):
    """Runs with every output buffer full of `byte`."""
    buffers = [output.allocate() for output in plan.outputs.values()]
    for buffer in buffers:
        buffer.reshape(-1).view(np.uint8).fill(byte)
    buffers = [place(buffer) for buffer in buffers]
    if isinstance(plan.work, str):
        isa.call_kernel(plan.work, (*buffers, *plan.args))
    else:
        plan.work(*buffers, *plan.args)
    return plan.results(buffers)


def check_declared(signature, results):
    required = {slot.name for slot in signature.outputs.values() if not slot.optional}
    assert required <= set(results) <= set(signature.outputs)
    for name, tensor in results.items():
        slot = signature.outputs[name]
        assert dtype_name(tensor.data) in slot.dtypes
        assert slot.rank[0] <= tensor.data.ndim <= slot.rank[1]
        assert slot.lod_levels[0] <= len(tensor.lod) <= slot.lod_levels[1]
        checked_lod(tensor.lod, tensor.data.shape)


def contents(tensor):
    data = tensor.data.ravel()
    values = data.tolist() if data.dtype == object else data.tobytes()
    return tensor.data.shape, [level.tolist() for level in tensor.lod], values


def nans(tensor):
    return contents(Tensor(tensor.data != tensor.data, tensor.lod))


def is_answered(operator, request):
    """Raises if the answer is unsound on any instruction set."""
    try:
        plan = operator.plan(request.inputs(), as_attributes(request.attrs), LIMITS)
        first = run_over(plan, 0xFF, guarded)
    except InternalError:
        raise
    except LodserveError:
        return False
    check_declared(operator.signature, first)
    before = isa.current()
    try:
        for each in isa.supported():
            isa.select(each)
            results = first if each == before else run_over(plan, 0xFF, guarded)
            for name, tensor in run_over(plan, 0x5A, np.copy).items():
                assert contents(tensor) == contents(results[name]), f"{each} skips part of {name}"
                assert nans(tensor) == nans(first[name]), f"{each} differs in {name}'s NaNs or size"
    finally:
        isa.select(before)
    return True
