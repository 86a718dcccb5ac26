import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import NUMERIC, Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown

_INT32_MAX = 2**31 - 1

_IMAGES = "`[N, C, H, W]` or `[N, H, W, C]`."
_OUT_SIZE = Slot("OutSize", "`[2]`: the new height and width.", ("int32",), (1, 1), optional=True)
_LOD = "LoD is dropped."


def _attrs(method: str, align_mode_doc: str) -> list[Attr]:
    return [
        Attr("data_layout", str, "The order of the axes.", "NCHW", choices=("NCHW", "NHWC")),
        Attr("out_h", int, "The new height.", 0),
        Attr("out_w", int, "The new width.", 0),
        Attr("scale", float, "Factors for the height and the width.", [], is_list=True),
        Attr("align_corners", bool, "Make the corner pixels of both sizes coincide.", True),
        Attr("align_mode", int, align_mode_doc, 1, choices=(0, 1)),
        Attr(
            "interp_method",
            str,
            "Has no effect: the operator decides the method.",
            method,
            choices=("bilinear", "nearest"),
        ),
    ]


@operator(
    inputs=[Slot("X", _IMAGES, rank=(4, 4)), _OUT_SIZE],
    outputs=[Slot("Out", "The resized images, in the same layout.", rank=(4, 4))],
    attrs=_attrs("bilinear", "0 reads at pixel centres, unless `align_corners`."),
    lod=_LOD,
    example=Example({"X": [[[[0.0, 2.0], [4.0, 6.0]]]]}, {"out_h": 2, "out_w": 3}),
)
def bilinear_interp_v2(
    *,
    X: Tensor,
    OutSize: Tensor | None,
    data_layout: str,
    out_h: int,
    out_w: int,
    scale: list[float],
    align_corners: bool,
    align_mode: int,
    **_: str,
) -> Plan:
    """Resizes images by mixing the four pixels around each position.

    The size comes from `OutSize`, else `trunc(in * scale)`, else `out_h` and `out_w`. If it is
    unchanged, `X` is copied. Along each axis the step `r` is 0 if `out` is 1, else
    `(in - 1) / (out - 1)` with `align_corners`, else `1 / scale` if that is given, else `in / out`.

    Pixel `i` reads at `r * i`, clamped into the image. With `align_corners` false and `align_mode`
    0 it reads at `r * (i + 0.5) - 0.5`, as OpenCV does.
    """
    size = _new_size(X.data, data_layout, OutSize, scale, (out_h, out_w))
    half_pixel = align_mode == 0 and not align_corners
    return _plan("bilinear_interp", X.data, data_layout, size, scale, align_corners, half_pixel)


@operator(
    inputs=[Slot("X", _IMAGES, NUMERIC, rank=(4, 4)), _OUT_SIZE],
    outputs=[Slot("Out", "The resized images, in the same layout and dtype.", NUMERIC, (4, 4))],
    attrs=_attrs("nearest", "Has no effect."),
    lod=_LOD,
    example=Example({"X": [[[[1, 2], [3, 4]]]]}, {"scale": [1.0, 2.0], "align_corners": False}),
)
def nearest_interp_v2(
    *,
    X: Tensor,
    OutSize: Tensor | None,
    data_layout: str,
    out_h: int,
    out_w: int,
    scale: list[float],
    align_corners: bool,
    **_: str | int,
) -> Plan:
    """Resizes images by repeating or skipping pixels.

    The size and the step `r` are those of `bilinear_interp_v2`. Pixel `i` is a copy of pixel
    `trunc(r * i)`, or of `trunc(r * i + 0.5)` with `align_corners`; `r * i` is a float32.
    """
    size = _new_size(X.data, data_layout, OutSize, scale, (out_h, out_w))
    return _plan("nearest_interp", X.data, data_layout, size, scale, align_corners, align_corners)


def _old_size(x: Array, layout: str) -> tuple[int, ...]:
    return x.shape[2:] if layout == "NCHW" else x.shape[1:3]


def _new_size(
    x: Array, layout: str, out_size: Tensor | None, scale: list[float], given: tuple[int, int]
) -> list[int]:
    old = _old_size(x, layout)
    if 0 in old:
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)} in {layout}, but its height and width must be at least 1"
        )
    if scale and not (len(scale) == 2 and all(0 < factor <= _INT32_MAX for factor in scale)):
        raise InvalidArgumentError(
            f"scale = {shown(list(scale))}, but must be two factors, for the height and the width, "
            f"above 0 and at most {_INT32_MAX}"
        )
    size: list[int]
    if out_size is not None:
        if len(out_size.data) != 2:
            raise InvalidArgumentError(
                f"OutSize has {len(out_size.data)} entries, but must have 2: height and width"
            )
        source, size = "OutSize", out_size.data.tolist()
    elif scale:
        source = f"scale = {scale}"
        size = [int(np.float32(n) * np.float32(by)) for n, by in zip(old, scale, strict=True)]
    elif given == (0, 0):
        raise InvalidArgumentError("missing size: give out_h and out_w, scale, or input OutSize")
    else:
        source, size = "out_h and out_w", list(given)
    if min(size) < 1:
        raise InvalidArgumentError(
            f"the size from {source} is {size}, but its height and width must be at least 1"
        )
    return size


def _plan(
    kernel: str,
    x: Array,
    layout: str,
    size: list[int],
    scale: list[float],
    align_corners: bool,
    mode: bool,
) -> Plan:
    old = _old_size(x, layout)
    if layout == "NCHW":
        shape, planes, pixel = (*x.shape[:2], *size), len(x) * x.shape[1], x.itemsize
    else:
        shape, planes, pixel = (len(x), *size, x.shape[3]), len(x), x.itemsize * x.shape[3]
    if planes and old[1] * pixel > _INT32_MAX:
        raise TooLargeError(
            f"X of shape {list(x.shape)} has rows of {old[1] * pixel} bytes, "
            f"but they can have at most {_INT32_MAX}"
        )
    steps = map(_step, old, size, scale or (None, None), (align_corners, align_corners))
    out = Output(shape, dtype_name(x))
    # Tables with an entry for each output row, and for each word or byte of one.
    words = pixel if pixel % 4 else pixel // 4
    scratch = 24 * (size[0] + size[1] * words) if x.size else 0
    args = (x, (planes, *old, *size, pixel), *steps, mode)
    return Plan({"Out": out}, kernel, args, scratch=scratch)


def _step(old: int, new: int, scale: float | None, align_corners: bool) -> float:
    """Rounded to float32, as the kernel takes it, this equals a division in float32."""
    if new == 1:
        return 0.0
    if align_corners:
        return (old - 1) / (new - 1)
    if scale is None:
        return old / new
    # The floor keeps the step finite, and far beyond any image.
    return 1 / max(float(np.float32(scale)), 1e-30)
