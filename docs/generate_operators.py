"""Prints operators.md, from the declarations and from running their examples."""

import numpy as np

from lodserve_kernels import Tensor, isa, run
from lodserve_kernels.registry import OPERATORS
from lodserve_kernels.signature import ANY_RANK, Attr, Signature, Slot
from lodserve_proto.dtypes import NUMERIC

INTRODUCTION = """\
# Operators

<!-- Written by `make docs` from the declarations. -->

Names and defaults are PaddlePaddle's wherever it has the operator. A name also works without its
version suffix: `top_k` is `top_k_v2`. An input of another numeric type is
[converted](client.md#what-a-call-takes). `lodserve ops NAME` prints the same in a terminal.
"""


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |" for line in lines
    )


def slot_row(side: str, slot: Slot) -> list[str]:
    least, most = slot.rank
    rank = "any" if slot.rank == ANY_RANK else str(least) if least == most else f"{least}-{most}"
    dtypes = "any number" if set(slot.dtypes) == set(NUMERIC) else ", ".join(slot.dtypes)
    role = side + (", list" if slot.is_list else "") + (", optional" if slot.optional else "")
    return [f"`{slot.name}`", role, dtypes, rank, slot.doc]


def attr_row(attr: Attr) -> list[str]:
    default = "required" if attr.required else "" if attr.default is None else f"`{attr.default!r}`"
    notes = [attr.doc]
    if attr.choices:
        notes.append(f"One of {', '.join(f'`{choice!r}`' for choice in attr.choices)}.")
    if attr.minimum is not None:
        notes.append(f"At least {attr.minimum}.")
    if attr.maximum is not None:
        notes.append(f"At most {attr.maximum}.")
    return [f"`{attr.name}`", attr.type_name, default, " ".join(notes)]


def literal(value: object) -> str:
    if isinstance(value, Tensor):
        data = (
            value.data.astype(float).round(3) + 0.0 if value.data.dtype.kind == "f" else value.data
        )
        lod = [level.tolist() for level in value.lod]
        return f"Tensor({data.tolist()}, lod={lod})" if lod else str(data.tolist())
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return f"np.{value.dtype}({value.tolist()})" if isinstance(value, np.ndarray) else repr(value)


def example(signature: Signature) -> str:
    assert signature.example
    inputs, attrs = signature.example.inputs, signature.example.attrs
    given = ", ".join(f"{slot!r}: {literal(value)}" for slot, value in inputs.items())
    arguments = [repr(signature.name), f"{{{given}}}", *([repr(dict(attrs))] if attrs else [])]
    call = f"client.run({', '.join(arguments)})"
    if len(call) > 100:
        call = "client.run(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    results = [f"# {slot}: {literal(t)}" for slot, t in run(signature.name, inputs, attrs).items()]
    return "\n".join(["```python", call.replace("'", '"'), *results, "```"])


def section(signature: Signature) -> str:
    slots = [slot_row("in", slot) for slot in signature.inputs.values()]
    slots += [slot_row("out", slot) for slot in signature.outputs.values()]
    attrs = [attr_row(attr) for attr in signature.attrs.values()]
    parts = [
        f"## {signature.name}",
        signature.doc,
        table(["slot", "role", "dtypes", "rank", "meaning"], slots),
        table(["attribute", "type", "default", "meaning"], attrs) if attrs else "",
        f"**LoD.** {signature.lod}",
        example(signature),
    ]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    isa.select("portable")  # The same last digits on every machine.
    signatures = [operator.signature for operator in OPERATORS.values()]
    index = [[f"[{s.name}](#{s.name})", s.doc.partition("\n")[0]] for s in signatures]
    print(INTRODUCTION)
    print(table(["operator", "summary"], index), *map(section, signatures), sep="\n\n")


if __name__ == "__main__":
    main()
