"""Changes that keep a message or a document well-formed, to get past parsers that are not ours."""

import json
import math
from contextlib import suppress
from copy import deepcopy

from lodserve_proto.dtypes import NUMERIC, TEXT
from lodserve_server.transports.oip.conventions import DATATYPES
from support.any_request import FLOATS, INTS

WORDS = ["", "X", "Y", "Out", "X.0", "X.1", "X.lod.0", "X.lod.1", "Out.lod.0", "X.item_lengths"]
WORDS += ["axis", "k", "shape", "lod", "data", "dtype", "tensors", "lodserve_format", "NaN"]
WORDS += ["1", "-1", "0,0", "[1, 2.5]", '["a", 1]', "true", "1e999", "9" * 30, "²", "\0", "\ud800"]
WORDS += ["shared_memory_region", "shared_memory_byte_size", "classification", "YQ==", "$k"]
WORDS += ["type", "default", "example", "example_lod", "example_shape", "lod_levels", "choices"]
WORDS += ["minimum", "image", "int list", "op", "from", "softmax", "cast", "sequence_concat"]
WORDS += [*NUMERIC, *TEXT, *DATATYPES.values()]
NUMBERS = [*INTS, 2**63, 2**64 - 1, 10**400, *FLOATS]


def edit_message(message, rng):
    """Sets, clears, adds or repeats one field of a protobuf message, at any depth."""
    present = [field for field, _ in message.ListFields()]
    field = rng.choice([*message.DESCRIPTOR.fields, *present, *present])
    value, action = getattr(message, field.name), rng.randrange(8)
    with suppress(TypeError, ValueError, OverflowError):  # The field cannot hold that value.
        if action == 7:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            edit_message(value[rng.choice(sorted(value) if value and action else WORDS)], rng)
        elif not field.is_repeated and field.message_type:
            edit_message(value, rng)
        elif not field.is_repeated:
            setattr(message, field.name, _scalar(value, rng))
        elif not value or action == 6:
            if field.message_type:
                edit_message(value.add(), rng)
            else:
                blank = {field.TYPE_STRING: "", field.TYPE_BYTES: b""}.get(field.type, 0)
                value.append(_scalar(blank, rng))
        else:
            index = rng.randrange(len(value))
            if action == 5:
                del value[index]
            elif action == 4:
                value.append(value[index])
            elif field.message_type:
                edit_message(value[index], rng)
            else:
                value[index] = _scalar(value[index], rng)


def odd_field(rng):
    """A delimited field as no encoder writes it: with padded varints, or within another one."""

    def varint(value):
        padding = rng.choice([0, 0, 0, 1, 4, 5, 9, 10])
        return bytes([value | 0x80, *[0x80] * (padding - 1), 0] if padding else [value])

    content = rng.randbytes(rng.choice([0, 4]))
    for _ in range(rng.randint(1, 2)):
        content = varint(rng.randrange(8) << 3 | 2) + varint(len(content)) + content
    return content


def damaged(content, rng):
    content = bytearray(content)
    for _ in rng.edits()[1:]:
        content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content)


def edited_document(node, rng):
    """A copy of nested lists and dicts, with one change at any depth."""
    action = rng.randrange(8)
    if action == 7:
        return rng.choice([[node], [node, node], {rng.choice(WORDS): node}, [], {}, None, True])
    if action == 6 or not isinstance(node, list | dict):
        return _scalar(node if action < 4 else rng.choice(["", 0]), rng)
    keys = list(node) if isinstance(node, dict) else range(len(node))
    node = node.copy()
    if action == 5 or not node:
        item = deepcopy(rng.choice([0, "", [], *(node[key] for key in keys)]))
        return node | {rng.choice(WORDS): item} if isinstance(node, dict) else [*node, item]
    key = rng.choice(keys)
    if action == 4:
        del node[key]
    else:
        node[key] = edited_document(node[key], rng)
    return node


def as_toml(node, *, top=True):
    if isinstance(node, dict):
        pairs = [f"{json.dumps(key)} = {as_toml(item, top=False)}" for key, item in node.items()]
        return "\n".join(pairs) if top else f"{{{', '.join(pairs)}}}"
    if isinstance(node, list):
        return f"[{', '.join(as_toml(item, top=False) for item in node)}]"
    if isinstance(node, float) and not math.isfinite(node):
        return str(node)
    return "1979-05-27" if node is None else json.dumps(node)


def _scalar(old, rng):
    if isinstance(old, bytes):
        start = rng.randrange(len(old) + 1)
        return old[:start] + rng.randbytes(4) + old[start + rng.choice([4, 4, 0, len(old)]) :]
    if isinstance(old, str):
        return rng.choice([rng.choice(WORDS), old + rng.choice([".0", ".lod.0", ",", ".Out"])])
    return rng.choice([*NUMBERS, *range(6, 16)])
