"""Turns the values of `check --input` into calls."""

import json
import mimetypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lodserve_proto.attributes import Attribute
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensors
from lodserve_proto.v1.target_pb2 import SlotSpec, Target
from lodserve_server.cli import tensor_files
from lodserve_server.cli.call_arguments import (
    expanded_path,
    read_attrs,
    read_inputs,
    split_word,
)
from lodserve_server.transports.slots import is_for

# Python's own table lacks these.
_NEWER_IMAGES = (".webp", ".avif", ".heic", ".heif")


@dataclass(frozen=True)
class Sample:
    """The arguments of one call, as `lodserve call` takes them."""

    title: str
    words: Sequence[str]
    lods: Sequence[str]
    attrs: Sequence[str]

    def read(self, target: Target) -> tuple[Tensors, dict[str, Attribute]]:
        inputs = read_inputs(target, self.words, self.lods)
        lists = {slot.name for slot in target.inputs if slot.is_list}
        tensors = {name: each if name in lists else each[0] for name, each in inputs.items()}
        return tensors, read_attrs(target, self.attrs)


@dataclass(frozen=True)
class Samples:
    """The values of --input, --lod and --attr."""

    words: Sequence[str] = ()
    lods: Sequence[str] = ()
    attrs: Sequence[str] = ()

    def only_for(self, target: Target) -> "Samples":
        """Leaves out what names another pipeline's inputs and attributes."""
        own = {None, *(slot.name for slot in target.inputs), *(attr.name for attr in target.attrs)}
        given = (self.words, self.lods, self.attrs)
        return Samples(*([w for w in words if split_word(w)[0] in own] for words in given))

    def calls(self, target: Target) -> list[Sample]:
        """Pairs the inputs' values in order. An input with one value has it in every call."""
        slots = {slot.name: slot for slot in target.inputs}
        columns: dict[str | None, list[tuple[str, str]]] = {}
        for word in self.words:
            name, value = split_word(word)
            if name is None and len(slots) == 1:
                name = target.inputs[0].name
            is_folder = name in slots and value and os.path.isdir(expanded_path(value))  # noqa: PTH112
            found = (
                _in_folder(expanded_path(value), slots[name])
                if name and is_folder
                else [(word, word)]
            )
            columns.setdefault(name, []).extend(found)
        count = max(map(len, columns.values()), default=0)
        if any(len(column) not in (1, count) for column in columns.values()):
            counts = ", ".join(f"{len(v)} for {name or 'files'}" for name, v in columns.items())
            raise InvalidArgumentError(
                f"each input needs one value, or as many as the others, but there are {counts}"
            )
        rows = ([each[n % len(each)] for each in columns.values()] for n in range(count))
        return [
            Sample(
                " ".join(title for title, _ in row),
                [word for _, word in row],
                self.lods,
                self.attrs,
            )
            for row in rows
        ]


def _in_folder(folder: Path, slot: SlotSpec) -> list[tuple[str, str]]:
    """Returns a title and an argument for each file that the slot can take."""
    from lodserve_server.pipelines.text_files import read_text
    from lodserve_server.pipelines.walking import walk

    found = []
    for path in (folder / name for name in walk(folder, enters=lambda name: True)):
        word, suffix = f"{slot.name}={path}", path.suffix.lower()
        if slot.is_list:  # Photos often lie among their annotations.
            kind = mimetypes.guess_type(path.name)[0] or ""
            if kind.startswith("image/") or suffix in (*_NEWER_IMAGES, ".npy", ".npz"):
                found.append((word, word))
        elif suffix in tensor_files.SUFFIXES or is_for("bytes", slot):
            found.append((word, word))
        elif is_for("string", slot) and suffix in (".txt", ".md"):
            found.append((word, f"{slot.name}={json.dumps(read_text(path))}"))
    if not found:
        raise InvalidArgumentError(f"{folder} has no file that the input {slot.name} can take")
    return found
