from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, moving
from lodserve_kernels.origins import Copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "The tensor to cut from.", ANY_DTYPE, rank=(1, 6)),
        Slot("Y", "Its shape replaces `shape`; its values are unused.", ANY_DTYPE, optional=True),
        Slot("Offsets", "Replaces `offsets`.", ("int32", "int64"), rank=(1, 1), optional=True),
    ],
    outputs=[Slot("Out", "The window, in the dtype of `X`.", ANY_DTYPE, rank=(1, 6))],
    attrs=[
        Attr("offsets", int, "Where the window starts in each dimension.", [], is_list=True),
        Attr("shape", int, "The window's extents; -1 takes the rest.", [], is_list=True),
    ],
    lod="LoD is dropped.",
    example=Example({"X": [[1, 2, 3], [4, 5, 6]]}, {"offsets": [0, 1], "shape": [-1, 2]}),
    origins=lambda call: {"Out": Copied("X", call["offsets"][-1])} if call["offsets"] else {},
)
def crop(
    X: Tensor, Y: Tensor | None, Offsets: Tensor | None, offsets: list[int], shape: list[int]
) -> Plan:
    """Cuts a window out of a tensor.

    `Out[i0, i1, ...] = X[offsets[0] + i0, offsets[1] + i1, ...]`. Give exactly one of `offsets`
    and `Offsets`, and either `shape` or `Y`. The window must lie inside `X`; an extent of 0 gives
    an empty output.
    """
    x = X.data
    if (Offsets is None) == (not offsets):
        raise InvalidArgumentError(
            "give exactly one of the attribute offsets and the input Offsets"
        )
    if Y is None and not shape:
        raise InvalidArgumentError(
            "missing attribute shape (int list), or an input Y of that shape"
        )
    offsets_name, given = ("offsets", offsets) if Offsets is None else ("Offsets", Offsets.data)
    shape_name, extents = ("shape", shape) if Y is None else ("Y.shape", Y.data.shape)
    for name, count in ((offsets_name, len(given)), (shape_name, len(extents))):
        if count != x.ndim:
            raise InvalidArgumentError(
                f"{name} has {count} entries, but needs one per dimension of X ({x.ndim})"
            )

    starts = [int(start) for start in given]
    window = []
    for axis, (start, extent, size) in enumerate(zip(starts, extents, x.shape, strict=True)):
        if start < 0:
            raise InvalidArgumentError(f"{offsets_name}[{axis}] = {start}, but must be at least 0")
        if extent < -1:
            raise InvalidArgumentError(f"{shape_name}[{axis}] = {extent}, but must be at least -1")
        end = start + max(extent, 0)
        if end > size:
            term = "" if extent == -1 else f" + {shape_name}[{axis}]"
            raise InvalidArgumentError(
                f"{offsets_name}[{axis}]{term} = {end} exceeds dimension {axis} of X ({size})"
            )
        window.append(size - start if extent == -1 else extent)

    out = Output(tuple(window), dtype_name(x))
    return moving(Plan({"Out": out}, "crop", (x, x.shape, starts, window, x.itemsize)))
