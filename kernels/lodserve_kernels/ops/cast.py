from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._moving import copying
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import NUMERIC, dtype_name
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[Slot("X", "The numbers to convert.", NUMERIC)],
    outputs=[Slot("Out", "In the shape of `X`.", NUMERIC)],
    attrs=[Attr("out_dtype", str, "The dtype of `Out`.", choices=NUMERIC)],
    lod="`Out` keeps the LoD of `X`.",
    example=Example({"X": [-1.5, 2.7, 300.0]}, {"out_dtype": "uint8"}),
    origins=copied(),
)
def cast(X: Tensor, out_dtype: str) -> Plan:
    """Converts numbers to another dtype.

    From a float to an integer, the fraction is cut off, a value out of range becomes the nearest
    limit, and NaN becomes 0. Between integers, a value out of range wraps around, as in NumPy. To
    a float, a value is rounded to the nearest, and one too large becomes infinite. To bool,
    everything but zero is true, NaN included.
    """
    x, dtype = X.data, dtype_name(X.data)
    out = Output(x.shape, out_dtype, X.lod)
    if dtype == out_dtype:
        return copying(x, out)
    return Plan({"Out": out}, "cast", (x, x.size, NUMERIC.index(dtype), NUMERIC.index(out_dtype)))
