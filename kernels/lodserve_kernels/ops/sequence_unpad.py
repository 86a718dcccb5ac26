from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._lengths import LENGTH_DTYPES, checked_lengths
from lodserve_kernels.ops._moving import ANY_DTYPE, moving, row_bytes
from lodserve_kernels.origins import copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import ANY_DEPTH, Example, Slot
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor


@operator(
    inputs=[
        Slot("X", "`[B, L, ...]`: a padded batch.", ANY_DTYPE, rank=(2, 8)),
        Slot("Length", "`[B]` or `[B, 1]`: from 0 to `L` each.", LENGTH_DTYPES, rank=(1, 2)),
    ],
    outputs=[
        Slot(
            "Out",
            "`[sum(Length), ...]`, in the dtype of `X`.",
            ANY_DTYPE,
            rank=(2, 7),
            lod_levels=(1, 8),
        )
    ],
    lod="`Out` has the levels of `X`, if any, and a last one from `Length`.",
    example=Example({"X": [[1, 2], [3, 0]], "Length": [2, 1]}),
    origins=copied(),
)
def sequence_unpad(X: Tensor, Length: Tensor) -> Plan:
    """Turns a padded batch into sequences.

    Sequence `b` is the first `Length[b]` steps of `X[b]`. An `X` of shape `[B, L]` gives
    `[sum(Length), 1]`.
    """
    x = X.data
    if len(X.lod) == ANY_DEPTH[1]:
        raise InvalidArgumentError(
            f"X has {len(X.lod)} LoD levels, but must have fewer: Out adds one"
        )
    offsets = offsets_of(checked_lengths("Length", Length.data, "X", x))
    out = Output((offsets.item(-1), *(x.shape[2:] or (1,))), dtype_name(x), (*X.lod, offsets))
    return moving(Plan({"Out": out}, "sequence_unpad", (x, offsets, *x.shape[:2], row_bytes(x, 2))))
