import json
import shlex
from typing import Any

import click

from lodserve_kernels.registry import OPERATORS, find_operator
from lodserve_proto.dtypes import NUMERIC
from lodserve_proto.tensor import Tensor, as_tensors
from lodserve_proto.v1.target_pb2 import Target
from lodserve_server.cli.connection import access_options, connected, json_option, timeout_option
from lodserve_server.cli.terminal import print_json, print_lines, print_table
from lodserve_server.json_tensors import to_json
from lodserve_server.transports.describe import describe
from lodserve_server.transports.documents import as_plain


@click.command()
@click.argument("name", required=False)
@click.option(
    "--address",
    envvar="LODSERVE_ADDRESS",
    show_envvar=True,
    metavar="HOST:PORT",
    help="Ask this server, which also knows its pipelines.",
)
@access_options
@timeout_option
@json_option
def ops(name: str | None, address: str | None, timeout: float, as_json: bool) -> None:
    """List the operators, or describe one. Needs no server."""
    if address:
        with connected(address, timeout) as client:
            found = client.targets() if name is None else [client.describe(name)]
            targets = [as_plain(target) for target in found]
    else:
        targets = [as_plain(target) for target in _local_targets(name)]
    if as_json:
        print_json(targets if name is None else targets[0])
    elif name is None:
        rows = ([t["name"], t["kind"], t["doc"].partition("\n")[0]] for t in targets)
        print_table(["Name", "Kind", "Summary"], rows)
    else:
        _print_target(targets[0], address)


def _local_targets(name: str | None) -> list[Target]:
    operators = OPERATORS.values() if name is None else [find_operator(name)]
    return [describe("operator", each.signature) for each in operators]


def _print_target(target: dict[str, Any], address: str | None) -> None:
    print_lines([f"{target['name']} ({target['kind']})", "", *target["doc"].split("\n")])
    for headings, rows in (
        (["Input", "Type", "Meaning"], [_slot_row(slot) for slot in target["inputs"]]),
        (["Output", "Type", "Meaning"], [_slot_row(slot) for slot in target["outputs"]]),
        (["Attribute", "Type", "Default", "Meaning"], [_attr_row(a) for a in target["attrs"]]),
    ):
        if rows:
            click.echo()
            print_table(headings, rows)
    if target["lod_rule"]:
        print_lines(["", f"LoD: {target['lod_rule']}"])
    words = ["lodserve", "call", target["name"], *_example_words(target)]
    print_lines(["", "Try: " + shlex.join([*words, "--address", address] if address else words)])


def _slot_row(slot: dict[str, Any]) -> list[str]:
    facts = ["any number" if set(slot["dtypes"]) == set(NUMERIC) else "|".join(slot["dtypes"])]
    least, most = slot["min_rank"], slot["max_rank"]
    facts.append(f"rank {least}" if least == most else f"rank {least}-{most}")
    flags = {"LoD": slot["min_lod_levels"], "list": slot["is_list"], "optional": slot["optional"]}
    facts += [word for word, applies in flags.items() if applies]
    return [slot["name"], ", ".join(facts), slot["doc"]]


def _attr_row(attr: dict[str, Any]) -> list[str]:
    facts = [attr["type"] + (" list" if attr["is_list"] else "")]
    if attr["choices"]:
        facts.append("|".join(map(_as_word, attr["choices"])))
    for bound, words in (("minimum", "at least"), ("maximum", "at most")):
        if attr[bound] is not None:
            facts.append(f"{words} {attr[bound]:.12g}")
    default = "-" if attr["default_value"] is None else _as_word(attr["default_value"])
    return [
        attr["name"],
        ", ".join(facts),
        "required" if attr["required"] else default,
        attr["doc"],
    ]


def _example_words(target: dict[str, Any]) -> list[str]:
    """The arguments of the declared example, or else a pattern to fill in."""
    operator = OPERATORS.get(target["name"]) if target["kind"] == "operator" else None
    example = operator and operator.signature.example
    if not example:
        words = [f"{slot['name']}=FILE" for slot in target["inputs"] if not slot["optional"]]
        attrs = {attr["name"]: attr["type"].upper() for attr in target["attrs"] if attr["required"]}
    else:
        words, attrs = [], dict(example.attrs)
        for slot, given in as_tensors(example.inputs).items():
            for tensor in given if isinstance(given, list) else [given]:
                words += _tensor_words(slot, tensor)
    for name, value in attrs.items():
        words += ["--attr", f"{name}={_as_word(value)}"]
    return words


def _tensor_words(slot: str, tensor: Tensor) -> list[str]:
    fields = to_json(tensor)
    # A bare list cannot tell bytes from strings, or give the shape of an empty tensor.
    if fields["dtype"] == "bytes" or tensor.data.size == 0:
        return [f"{slot}={_as_word(fields)}"]
    lod = ["--lod", f"{slot}={_as_word(fields['lod'])}"] if tensor.lod else []
    return [f"{slot}={_as_word(tensor.data.tolist())}", *lod]


def _as_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
