import numpy as np

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._lengths import LENGTH_DTYPES, greatest
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor

_DTYPES = {0: "bool", 2: "int32", 3: "int64", 5: "float32"}


@operator(
    inputs=[Slot("X", "Lengths, in any shape.", LENGTH_DTYPES, rank=(0, 7))],
    outputs=[Slot("Y", "The shape of `X`, and then `L`.", tuple(_DTYPES.values()), rank=(1, 8))],
    attrs=[
        Attr("maxlen", int, "`L`; negative for the greatest length. It may not be 0.", -1),
        Attr(
            "out_dtype",
            int,
            "0 for bool, 2 for int32, 3 for int64, 5 for float32.",
            choices=tuple(_DTYPES),
        ),
    ],
    lod="LoD is dropped.",
    example=Example({"X": [3, 1]}, {"out_dtype": 3}),
)
def sequence_mask(X: Tensor, maxlen: int, out_dtype: int) -> Plan:
    """Turns lengths into a mask, such as a transformer's attention mask.

    `Y[..., j]` is 1 where `j < X[...]`, and 0 elsewhere. A length may exceed `L`; a negative one
    counts as 0.
    """
    if maxlen == 0:
        raise InvalidArgumentError(
            "maxlen = 0, but must be positive, or -1 for the greatest length"
        )
    lengths = X.data.astype(np.int64)
    length = maxlen if maxlen > 0 else greatest(lengths)
    one = np.array(1, _DTYPES[out_dtype])
    out = Output((*lengths.shape, length), _DTYPES[out_dtype])
    return Plan({"Y": out}, "sequence_mask", (lengths, lengths.size, length, one, one.itemsize))
