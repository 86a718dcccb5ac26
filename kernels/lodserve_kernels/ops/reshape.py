import math

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import ANY_DTYPE, copying
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import ANY_RANK, Attr, Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown


@operator(
    inputs=[Slot("X", "The tensor to reshape.", ANY_DTYPE)],
    outputs=[Slot("Out", "The elements of `X`, in their order and dtype.", ANY_DTYPE)],
    attrs=[Attr("shape", int, "The new shape, of up to 8 dimensions.", is_list=True, minimum=-1)],
    lod="LoD is kept if the number of rows stays the same, and dropped otherwise.",
    example=Example({"X": [[1, 2, 3], [4, 5, 6]]}, {"shape": [0, -1, 1]}),
    origins=copied(),
)
def reshape(X: Tensor, shape: list[int]) -> Plan:
    """Gives a tensor another shape with as many elements.

    A 0 in `shape` copies that dimension of `X`. One entry may be -1, which takes what is left.
    """
    x = X.data
    if len(shape) > ANY_RANK[1]:
        raise _refusal(shape, f"have at most {ANY_RANK[1]} entries")
    if shape.count(-1) > 1:
        raise _refusal(shape, "have at most one -1")
    if 0 in shape[x.ndim :]:
        raise _refusal(shape, f"have a 0 only where X has a dimension to copy (rank {x.ndim})")
    # Copied dimensions are left out on both sides, so that an empty batch still settles the -1.
    left = math.prod(size for axis, size in enumerate(x.shape) if shape[axis : axis + 1] != [0])
    rest = left // math.prod(size for size in shape if size > 0)
    sizes = tuple(rest if size == -1 else size or x.shape[axis] for axis, size in enumerate(shape))
    if math.prod(sizes) != x.size:
        raise _refusal(shape, f"hold the {x.size} elements of X (shape {list(x.shape)})")
    return copying(x, Output(sizes, dtype_name(x), X.lod if sizes[:1] == x.shape[:1] else ()))


def _refusal(shape: list[int], rule: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"shape = {shown(shape)}, but must {rule}")
