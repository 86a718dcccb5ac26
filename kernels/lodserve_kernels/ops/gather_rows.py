import math

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, moving
from lodserve_kernels.origins import Copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

_LAYOUTS = ("[M, ...]", "[N, M, ...]", "[N, D, M]")


@operator(
    inputs=[
        Slot("X", "Values for each of M boxes, laid out as `axis` says.", ANY_DTYPE, rank=(1, 8)),
        Slot(
            "Index",
            "`[K, 1]` or `[K]`: `image * M + box`, as NMS gives.",
            ("int32",),
            rank=(1, 2),
            steers=False,
        ),
    ],
    outputs=[Slot("Out", "`[K, ...]`: a row for each index.", ANY_DTYPE, rank=(1, 8))],
    attrs=[
        Attr(
            "axis",
            int,
            "The axis of the boxes: 0 for `[M, ...]`, 1 for `[N, M, ...]`, 2 for `[N, D, M]`.",
            1,
            minimum=0,
            maximum=2,
        ),
        Attr(
            "columns",
            int,
            "`[start, stop]`: the part of each flattened row to take. By default, all of it.",
            [],
            is_list=True,
            minimum=0,
        ),
        Attr("shape", int, "A new shape for each row. One size may be -1.", [], is_list=True),
    ],
    lod="`Out` keeps the LoD of `Index`.",
    example=Example(
        {"X": [[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]], "Index": [[1], [0]]}, {"columns": [1, 3]}
    ),
    origins=lambda call: {"Out": Copied("X", call["columns"][0] if call["columns"] else 0)},
)
def gather_rows(X: Tensor, Index: Tensor, axis: int, columns: list[int], shape: list[int]) -> Plan:
    """Takes the rows that NMS kept from another tensor, such as keypoints or mask coefficients.

    An index may repeat. One that is negative, or past the last box, is an error.
    """
    x, index = X.data, Index.data
    if x.ndim <= axis or (axis == 2 and x.ndim != 3):
        raise InvalidArgumentError(
            f"X has shape {list(x.shape)}, but axis = {axis} needs {_LAYOUTS[axis]}"
        )
    if index.shape[1:] not in ((), (1,)):
        raise InvalidArgumentError(
            f"Index has shape {list(index.shape)}, but must be [K, 1] or [K]"
        )
    row = x.shape[1:2] if axis == 2 else x.shape[axis + 1 :]
    total, width = x.shape[axis] * (x.shape[0] if axis else 1), math.prod(row)
    start, stop = 0, width
    if columns:
        if len(columns) != 2 or not columns[0] <= columns[1] <= width:
            raise InvalidArgumentError(
                f"columns must be [start, stop], in order and within the {width} values of a row"
            )
        start, stop = columns
        row = (stop - start,)
    out = Output((len(index), *(_resolved(shape, stop - start) or row)), dtype_name(x), Index.lod)
    if len(index) and not total:
        raise InvalidArgumentError(f"Index has {len(index)} rows, but X has none to take")
    # The kernel checks the indices, so that one cached plan serves all of their values.
    stride = x.shape[2] if axis == 2 else 1
    args = (x, index, len(index), total, stride, width, start, stop, x.itemsize)
    return moving(Plan({"Out": out}, "gather_rows", args), repeats=True)


def _resolved(shape: list[int], count: int) -> list[int]:
    if not shape:
        return shape
    if len(shape) > 7:
        raise InvalidArgumentError(f"shape has {len(shape)} entries, of at most 7")
    known = math.prod(size for size in shape if size != -1)
    sizes = [count // max(known, 1) if size == -1 else size for size in shape]
    if shape.count(-1) > 1 or min(sizes) < 0 or math.prod(sizes) != count:
        raise InvalidArgumentError(f"shape = {shape}, but each row has {count} values")
    return sizes
