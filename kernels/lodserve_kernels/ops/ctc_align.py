from functools import partial

from lodserve_kernels.declaration import operator
from lodserve_kernels.ops._cutting import first_rows
from lodserve_kernels.ops._lengths import LENGTH_DTYPES, checked_lengths
from lodserve_kernels.origins import Copied
from lodserve_kernels.plan import Output, Plan
from lodserve_kernels.signature import Attr, Example, Slot
from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.lod import Lod
from lodserve_proto.tensor import Tensor, trusted_tensor

_TOKENS = ("int64", "int32")


@operator(
    inputs=[
        Slot(
            "Input",
            "`[T, 1]` or `[T]` with a LoD, or else `[B, L]`.",
            _TOKENS,
            rank=(1, 2),
            usual_levels=1,
        ),
        Slot(
            "InputLength",
            "Only without a LoD: `[B, 1]` or `[B]`, from 0 to `L` each.",
            LENGTH_DTYPES,
            rank=(1, 2),
            optional=True,
        ),
    ],
    outputs=[
        Slot(
            "Output",
            "The tokens that are left, in the form and dtype of `Input`.",
            _TOKENS,
            rank=(1, 2),
        ),
        Slot(
            "OutputLength",
            "Only without a LoD: `[B, 1]`, how many are left.",
            _TOKENS,
            rank=(2, 2),
            optional=True,
        ),
    ],
    attrs=[
        Attr("blank", int, "The token that stands for nothing.", 0),
        Attr("merge_repeated", bool, "Whether a run of one token becomes a single one.", True),
        Attr("padding_value", int, "Fills up each row of a `[B, L]` output.", 0),
    ],
    lod="The last level of `Input` gives the sequences. In `Output` that level has the new "
    "lengths, and the outer levels are kept.",
    example=Example({"Input": Tensor([1, 1, 0, 1, 2, 0, 3], lod=[[0, 5, 7]])}),
    origins=lambda call: {"Output": Copied("Input", blank=call["blank"])},
)
def ctc_align(
    Input: Tensor, InputLength: Tensor | None, blank: int, merge_repeated: bool, padding_value: int
) -> Plan:
    """Collapses CTC paths into labels.

    A token is dropped if it is the blank or, when merging, equals the input token before it in
    its sequence. So a blank between two equal tokens keeps both. With a LoD and nothing left,
    `Output` has no rows.
    """
    tokens, dtype = Input.data, dtype_name(Input.data)
    if (InputLength is None) == (not Input.lod):
        raise InvalidArgumentError("give exactly one of a LoD on Input and the input InputLength")
    out = Output(tokens.shape, dtype)
    if InputLength is None:
        if tokens.shape[1:] not in ((), (1,)):
            raise _misshapen(tokens, "[T, 1] or [T] with a LoD")
        offsets = Input.lod[-1]
        outputs = {"Output": out, "LoD": Output(offsets.shape, "int64")}
        args = (tokens, offsets, len(offsets) - 1, blank, merge_repeated)
        finish = partial(_cut, Input.lod[:-1])
        return Plan(outputs, f"ctc_align_{dtype}", args, finish, finish_is_reusable=True)

    if tokens.ndim != 2:
        raise _misshapen(tokens, "[B, L] with InputLength")
    if dtype == "int32" and not -(2**31) <= padding_value < 2**31:
        raise InvalidArgumentError(
            f"padding_value = {padding_value}, but must fit int32, the dtype of Input"
        )
    lengths = checked_lengths("InputLength", InputLength.data, "Input", tokens)
    return Plan(
        {"Output": out, "OutputLength": Output((len(tokens), 1), dtype)},
        f"ctc_align_padded_{dtype}",
        (tokens, lengths, *tokens.shape, blank, merge_repeated, padding_value),
    )


def _misshapen(tokens: Array, form: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"Input has shape {list(tokens.shape)}, but must be {form}")


def _cut(outer: Lod, tokens: Array, offsets: Array) -> dict[str, Tensor]:
    offsets.setflags(write=False)
    return {"Output": trusted_tensor(first_rows(tokens, offsets.item(-1)), (*outer, offsets))}
