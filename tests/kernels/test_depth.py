"""Outer LoD levels only group the sequences: they never change what becomes of each."""

import numpy as np
import pytest

from lodserve import InvalidArgumentError
from lodserve_kernels import Tensor, run
from lodserve_kernels.registry import OPERATORS
from lodserve_kernels.signature import ANY_DEPTH
from lodserve_proto.tensor import as_tensors
from support.any_request import check_declared
from support.golden import assert_same

# Images have no sequences.
SHALLOW = {("prepare_image", "Image"), ("crop_boxes", "Image"), ("crop_corners", "Image")}


def levels(tensor):
    return [level.tolist() for level in tensor.lod]


def deepened(value, depth):
    if isinstance(value, list):
        return [deepened(tensor, depth) for tensor in value]
    lod = levels(value)
    while lod and len(lod) < depth:
        count = len(lod[0]) - 1
        lod.insert(0, [0, 0, count // 2, count])
    return Tensor(value.data, lod)


def test_every_input_takes_any_depth():
    for name, operator in OPERATORS.items():
        for slot in operator.signature.inputs.values():
            assert slot.lod_levels[1] == ANY_DEPTH[1] or (name, slot.name) in SHALLOW


@pytest.mark.parametrize("depth", [2, 3, ANY_DEPTH[1]])
@pytest.mark.parametrize("name", [n for n in OPERATORS if n.startswith(("sequence", "ctc_align"))])
def test_depth_changes_neither_the_rows_nor_the_last_level(name, depth):
    signature = OPERATORS[name].signature
    inputs, attrs = as_tensors(signature.example.inputs), signature.example.attrs
    want = run(name, inputs, attrs)
    deep = {slot: deepened(value, depth) for slot, value in inputs.items()}
    for _ in range(3):  # The third call runs a kept plan.
        got = run(name, deep, attrs)
        check_declared(signature, got)
        for slot, tensor in want.items():
            np.testing.assert_array_equal(got[slot].data, tensor.data, strict=True)
            if tensor.lod and name != "sequence_unpad":  # Its example has no LoD to deepen.
                assert (len(got[slot].lod), levels(got[slot])[-1]) == (depth, levels(tensor)[-1])


NESTED = Tensor([[1.0], [2], [3], [4], [5]], [[0, 2], [0, 1, 3], [0, 2, 2, 5]])


def test_pooling_removes_one_level_at_a_time():
    x = NESTED
    for sums in ([3, 0, 12], [3, 12], [15]):
        out = run("sequence_pool", {"X": x}, {"pooltype": "SUM"})["Out"]
        assert (out.data.ravel().tolist(), levels(out)) == (sums, levels(x)[:-1])
        x = out


def test_unpadding_undoes_padding():
    padded = run("sequence_pad", {"X": NESTED, "PadValue": 0})
    out = run("sequence_unpad", {"X": padded["Out"], "Length": padded["Length"]})["Out"]
    assert_same(out, NESTED)


def test_copies_stay_in_their_group():
    out = run("sequence_expand", {"X": NESTED, "Y": Tensor([0] * 3, [[0, 2, 2, 3]])})["Out"]
    assert_same(out, Tensor(NESTED.data[[0, 1, 0, 1, 2, 3, 4]], [[0, 2], [0, 2, 3], [0, 2, 4, 7]]))


def test_only_sequences_that_are_grouped_alike_are_joined():
    other = Tensor(NESTED.data, [[0, 2], [0, 2, 3], [0, 2, 2, 5]])
    with pytest.raises(InvalidArgumentError, match=r"X\[1\] has other outer LoD levels"):
        run("sequence_concat", {"X": [NESTED, other]})


def test_crop_boxes_keeps_the_outer_levels():
    images, boxes = [np.zeros((4, 4), np.uint8)] * 2, np.float32([[0, 0, 2, 2]] * 3)
    inputs = {"Image": images, "Boxes": Tensor(boxes, [[0, 0, 2], [0, 1, 3]])}
    out = run("crop_boxes", inputs, {"height": 2})["Out"]
    assert levels(out) == [[0, 0, 2], [0, 1, 3], [0, 2, 4, 6]]


def test_masks_keep_the_outer_levels_of_their_boxes():
    example = OPERATORS["decode_masks"].signature.example
    want = run("decode_masks", example.inputs, example.attrs)
    boxes = Tensor(example.inputs["Boxes"], [[0, 0, 1], [0, 1]])
    got = run("decode_masks", {**example.inputs, "Boxes": boxes}, example.attrs)
    for slot, tensor in want.items():
        assert levels(got[slot]) == [[0, 0, 1], *levels(tensor)]
        np.testing.assert_array_equal(got[slot].data, tensor.data)
