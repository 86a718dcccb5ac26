from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, moving
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown


@operator(
    inputs=[Slot("X", "The tensor to reorder.", ANY_DTYPE)],
    outputs=[Slot("Out", "In the dtype of `X`.", ANY_DTYPE)],
    attrs=[
        Attr("axis", int, "Each dimension of `X` once; negative counts from the end.", is_list=True)
    ],
    lod="LoD is kept if dimension 0 stays first, and dropped otherwise.",
    example=Example({"X": [[1, 2, 3], [4, 5, 6]]}, {"axis": [1, 0]}),
    origins=copied(),
)
def transpose(X: Tensor, axis: list[int]) -> Plan:
    """Reorders a tensor's dimensions.

    Dimension `i` of `Out` is dimension `axis[i]` of `X`: `[0, 3, 1, 2]` turns NHWC into NCHW.
    """
    x = X.data
    order = [index + x.ndim if index < 0 else index for index in axis]
    if sorted(order) != list(range(x.ndim)):
        raise InvalidArgumentError(
            f"axis = {shown(axis)}, but must name each of the {x.ndim} dimensions of X once"
        )
    moved = x.transpose(order)
    out = Output(moved.shape, dtype_name(x), X.lod if order[:1] == [0] else ())
    return moving(Plan({"Out": out}, "transpose", (x, moved.shape, moved.strides, x.itemsize)))
