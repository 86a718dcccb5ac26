from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._rounding import rounded_boxes
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown

_ENCODE, _DECODE = "encode_center_size", "decode_center_size"


@operator(
    inputs=[
        Slot("PriorBox", "`[M, 4]`: the priors, as (x1, y1, x2, y2).", rank=(2, 2), unrounded=True),
        Slot("PriorBoxVar", "`[M, 4]`: each prior's variance.", rank=(2, 2), optional=True),
        Slot(
            "TargetBox",
            "Boxes `[N, 4]` to encode, or offsets to decode: see `axis`.",
            rank=(2, 3),
            unrounded=True,
        ),
    ],
    outputs=[
        Slot("OutputBox", "Offsets `[N, M, 4]`, or boxes in the shape of `TargetBox`.", rank=(3, 3))
    ],
    attrs=[
        Attr("code_type", str, "The direction.", _ENCODE, choices=(_ENCODE, _DECODE)),
        Attr("box_normalized", bool, "If false, boxes are in pixels and sides are 1 longer.", True),
        Attr(
            "axis",
            int,
            "Offsets to decode are `[N, M, 4]` if 0, and `[M, N, 4]` if 1.",
            0,
            choices=(0, 1),
        ),
        Attr(
            "variance",
            float,
            "Four values for all priors, in place of `PriorBoxVar`.",
            [],
            is_list=True,
        ),
    ],
    lod="`OutputBox` keeps the LoD of `TargetBox`.",
    example=Example(
        {"PriorBox": [[0.0, 0.0, 0.5, 0.5]], "TargetBox": [[[0.5, 0.0, 0.0, 0.0]]]},
        {"code_type": _DECODE},
    ),
)
def box_coder(
    *,
    PriorBox: Tensor,
    PriorBoxVar: Tensor | None,
    TargetBox: Tensor,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> Plan:
    """Converts between boxes and their offsets (dx, dy, dw, dh) from prior boxes, as in SSD.

    Let `p` be 0 if `box_normalized`, else 1. A prior has the width `pw = x2 - x1 + p` and the
    centre `px = x1 + pw / 2`. The variance `v` is 1 unless given; y uses `v[1]` and `v[3]`.

    - Encoding pairs each box with each prior: `dx = ((x1 + x2) / 2 - px) / pw / v[0]` and
      `dw = log(abs((x2 - x1 + p) / pw)) / v[2]`.
    - Decoding gives `x1 = cx - w / 2` and `x2 = cx + w / 2 - p`, where `cx = px + v[0] * dx * pw`
      and `w = pw * exp(v[2] * dw)`.
    """
    priors, targets = PriorBox.data, TargetBox.data
    if priors.shape[1] != 4:
        raise InvalidArgumentError(f"PriorBox has shape {list(priors.shape)}, but must be [M, 4]")
    _check_variance(priors.shape, PriorBoxVar, variance)
    count, encode = len(priors), code_type == _ENCODE
    prior_axis = 1 if encode else 1 - axis
    if encode:
        fits, layout = targets.ndim == 2, "[N, 4] to be encoded"
    else:
        fits = targets.ndim == 3 and targets.shape[prior_axis] == count
        layout = f"[{count}, N, 4]" if axis else f"[N, {count}, 4]"
        layout += f" to be decoded with {count} priors and axis = {axis}"
    if not fits or targets.shape[-1] != 4:
        raise InvalidArgumentError(
            f"TargetBox has shape {list(targets.shape)}, but must be {layout}"
        )
    shape = (len(targets), count, 4) if encode else targets.shape
    priors = rounded_boxes("PriorBox", priors)
    targets = rounded_boxes("TargetBox", targets) if encode else targets.astype("f4", copy=False)
    arrays = (priors, None if PriorBoxVar is None else PriorBoxVar.data, targets)
    return Plan(
        {"OutputBox": Output(shape, lod=TargetBox.lod)},
        "box_coder",
        (*arrays, *shape[:2], prior_axis, encode, box_normalized, *(variance or [1.0] * 4)),
    )


def _check_variance(shape: tuple[int, ...], tensor: Tensor | None, values: list[float]) -> None:
    if len(values) not in (0, 4):
        raise InvalidArgumentError(f"variance = {shown(values)}, but must have 4 values or none")
    if tensor is None:
        return
    if values:
        raise InvalidArgumentError(
            f"variance = {values}, but must be empty if PriorBoxVar is given"
        )
    if tensor.data.shape != shape:
        raise InvalidArgumentError(
            f"PriorBoxVar has shape {list(tensor.data.shape)}, "
            f"but must have that of PriorBox, {list(shape)}"
        )
