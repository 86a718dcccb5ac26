import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._lengths import greatest, lengths_of
from lodserve_kernels.ops._moving import ANY_DTYPE, moving, row_bytes
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import TEXT, Array, convert, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "`[T, ...]`: the sequences.", ANY_DTYPE, rank=(1, 7), lod_levels=(1, 8)),
        Slot("PadValue", "One element, or one row of `X`.", ANY_DTYPE, steers=True),
    ],
    outputs=[
        Slot("Out", "`[B, L, ...]`, in the dtype of `X`.", ANY_DTYPE, rank=(2, 8)),
        Slot("Length", "`[B]`: each sequence's length.", ("int64",), rank=(1, 1)),
    ],
    attrs=[
        Attr("padded_length", int, "`L`; -1 for the longest sequence's length.", -1, minimum=-1)
    ],
    lod="The last level of `X` gives the sequences. Both outputs keep the outer levels.",
    example=Example({"X": Tensor([1, 2, 3], lod=[[0, 2, 3]]), "PadValue": 0}),
    origins=copied(),
)
def sequence_pad(X: Tensor, PadValue: Tensor, padded_length: int) -> Plan:
    """Pads sequences to one length, to make a dense batch.

    The padding follows the data. A sequence longer than `L` is an error. `PadValue` may have any
    dtype, if that of `X` can hold its values; only floats are rounded.
    """
    x, offsets = X.data, X.lod[-1]
    lengths = lengths_of(offsets)
    longest = greatest(lengths)
    length = longest if padded_length == -1 else padded_length
    if length < longest:
        raise InvalidArgumentError(
            f"padded_length = {length}, but sequence {lengths.argmax()} of X has {longest} rows"
        )
    if PadValue.data.size != 1 and PadValue.data.shape != x.shape[1:]:
        raise InvalidArgumentError(
            f"PadValue has shape {list(PadValue.data.shape)}, but must be one element or "
            f"have the shape of a row of X ({list(x.shape[1:])})"
        )
    pad = _as_padding(PadValue.data, x)
    outputs = {
        "Out": Output((len(lengths), length, *x.shape[1:]), dtype_name(pad), X.lod[:-1]),
        "Length": Output(lengths.shape, "int64", X.lod[:-1]),
    }
    args = (x, offsets, len(lengths), length, row_bytes(x), pad, pad.nbytes)
    return moving(Plan(outputs, "sequence_pad", args), repeats=True)


def _as_padding(pad: Array, x: Array) -> Array:
    """A copy of `pad` in the dtype of `x`."""
    given, dtype = dtype_name(pad), dtype_name(x)
    # Empty text is neither bytes nor strings yet.
    if given == dtype or (given in TEXT and dtype in TEXT and x.size == 0):
        return pad.copy()
    if pad.size == 0:
        return np.empty(0, x.dtype)
    if given in TEXT or dtype in TEXT:
        raise InvalidArgumentError(f"PadValue has dtype {given}, but X has {dtype}")
    if x.dtype.kind == "f":
        try:
            return convert(pad.astype(np.float64), dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"PadValue {error}, the dtype of X") from None
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    suspects = [pad.min(), pad.max()]
    if pad.dtype.kind == "f":
        suspects.extend(pad[pad != np.trunc(pad)][:1])
    for value in (suspect.item() for suspect in suspects):
        if not least <= value <= most or value % 1:
            raise InvalidArgumentError(
                f"PadValue holds {value}, but X has dtype {dtype}, "
                f"which holds whole numbers from {least} to {most}"
            )
    return pad.astype(x.dtype)
