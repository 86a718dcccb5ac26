"""Tensors in .npy, .npz and .json files, as docs/cli.md describes them. Nothing is pickled."""

import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import read_array, write_array

from lodserve_proto.dtypes import Array, dtype_name
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.tensor import Tensor
from lodserve_proto.wording import shown, unknown_name
from lodserve_server.json_tensors import from_json, is_tensor_object, parse_json, to_json

SUFFIXES = (".npz", ".json", ".npy")

# Every later release must still read every earlier version.
VERSION_KEY, VERSION = "lodserve_format", 1

_COMPANION = re.compile(r"(.+)\.(lod\.\d+|item_lengths)")
# zipfile raises a RuntimeError for encryption, and for a method or version that it lacks.
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile)

# This maps each tensor's name to a function that reads it. A tensor with no name is under "".
_Readers = dict[str, Callable[[], Tensor]]


def load_all(path: Path) -> dict[str, Tensor]:
    with _opened(path) as readers:
        return {name: _read(readers, name) for name in readers}


def load_one(path: Path, key: str | None, slot: str) -> Tensor:
    """The tensor named `key`; without a key, the only one, or the one named like the slot."""
    with _opened(path) as readers:
        if key is None and len(readers) == 1:
            (key,) = readers
        elif key is None and slot not in readers:
            raise InvalidArgumentError(
                f"holds {', '.join(readers) or 'no tensors'}; choose one as {path}:KEY"
            )
        elif key is not None and key not in readers:
            raise InvalidArgumentError(unknown_name("key", key, [*filter(None, readers)]))
        return _read(readers, slot if key is None else key)


def load_bytes(path: Path) -> bytes:
    with _about(path):
        return path.read_bytes()


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write = {".npz": _write_npz, ".json": _write_json, ".npy": _write_npy}[path.suffix.lower()]
    with replacing(path) as file:
        write(file, tensors)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes beside `path` and renames, so that a failure leaves an older file as it was."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with _about(path), draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def json_document(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {VERSION_KEY: VERSION, "tensors": {name: to_json(t) for name, t in tensors.items()}}


@contextmanager
def _about(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise error.within(str(path)) from None
    except OSError as error:
        raise InvalidArgumentError(f"{path}: {error.strerror or error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[_Readers]:
    suffix = path.suffix.lower()
    with _about(path), path.open("rb") as file:
        try:
            if suffix == ".json":
                yield _json_readers(parse_json(file.read()))
            elif suffix == ".npy":
                yield {"": lambda: Tensor(_read_npy(file))}
            else:
                yield _npz_readers(zipfile.ZipFile(file))
        except _DAMAGE as error:
            raise InvalidArgumentError(f"cannot be read as {suffix}: {error}") from None


def _read(readers: _Readers, name: str) -> Tensor:
    try:
        return readers[name]()
    except InvalidArgumentError as error:
        raise (error.within(name) if name else error) from None


def _read_npy(file: IO[bytes]) -> Array:
    try:
        array: Array = read_array(file, allow_pickle=False)
    # NumPy's header parser and the decompressors raise many kinds of exception.
    except Exception as error:
        raise ValueError(error) from None
    if array.dtype.kind == "U":
        codes = np.frombuffer(array.tobytes(), f"{array.dtype.byteorder}u4")
        if codes.max(initial=0) > sys.maxunicode:
            raise ValueError("its text is not valid Unicode")
    return array


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise InvalidArgumentError(f"{VERSION_KEY} is {shown(version)}, not an integer from 1 up")
    if version > VERSION:
        raise InvalidArgumentError(
            f"has {VERSION_KEY} {shown(version)}, but this release reads up to {VERSION}; "
            "upgrade lodserve"
        )


def _json_readers(document: Any) -> _Readers:
    if isinstance(document, dict) and VERSION_KEY in document:
        _check_version(document[VERSION_KEY])
        document = document.get("tensors")
        if not isinstance(document, dict):
            raise InvalidArgumentError("the field tensors must be an object of tensors by name")
    elif not isinstance(document, dict) or is_tensor_object(document):
        document = {"": document}
    return {name: partial(from_json, value) for name, value in document.items()}


def _npz_readers(archive: zipfile.ZipFile) -> _Readers:
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def array(key: str) -> Array:
        with archive.open(f"{key}.npy") as member:
            return _read_npy(member)

    def tensor(name: str) -> Tensor:
        data = array(name)
        levels = {key for key in keys if key.startswith(f"{name}.lod.")}
        ordered = [f"{name}.lod.{depth}" for depth in range(len(levels))]
        if missing := set(ordered) - levels:
            raise InvalidArgumentError(f"{min(missing)} is missing")
        if f"{name}.item_lengths" in keys:
            data = _padded(data, array(f"{name}.item_lengths"))
        return Tensor(data, map(array, ordered))

    if VERSION_KEY in keys:
        _check_version(array(VERSION_KEY).tolist())
        keys.remove(VERSION_KEY)
    return {key: partial(tensor, key) for key in keys if not _is_companion(key, keys)}


def _is_companion(key: str, names: Any) -> bool:
    match = _COMPANION.fullmatch(key)
    return match is not None and match[1] in names


def _padded(text: Array, lengths: Array) -> Array:
    """Gives back the trailing zeros that NumPy's fixed-width types drop."""
    if text.dtype.kind not in "SU" or lengths.dtype.kind != "i" or lengths.shape != text.shape:
        raise InvalidArgumentError("item_lengths must hold one integer for each item of text")
    zero = b"\0" if text.dtype.kind == "S" else "\0"
    pairs = zip(text.ravel().tolist(), lengths.ravel().tolist(), strict=True)
    items = [item.ljust(min(length, text.itemsize), zero) for item, length in pairs]
    return np.array(items, object).reshape(text.shape)


def _arrays(name: str, tensor: Tensor) -> dict[str, Array]:
    data = tensor.data
    arrays = {name: data} | {f"{name}.lod.{k}": level for k, level in enumerate(tensor.lod)}
    if data.dtype == object:
        lengths = np.array([len(item) for item in data.flat], np.int64).reshape(data.shape)
        kind = "U" if dtype_name(data) == "string" else "S"
        arrays[name] = data.astype(f"{kind}{lengths.max(initial=1)}")
        if arrays[name].tolist() != data.tolist():
            arrays[f"{name}.item_lengths"] = lengths
    return arrays


def _write_npz(file: IO[bytes], tensors: Mapping[str, Tensor]) -> None:
    arrays = {VERSION_KEY: np.array(VERSION)}
    for name, tensor in tensors.items():
        if name == VERSION_KEY or _is_companion(name, tensors):
            raise InvalidArgumentError(f"the key {name} has another meaning here; save as .json")
        arrays |= _arrays(name, tensor)
    # np.savez would take an output named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                write_array(member, array, allow_pickle=False)


def _write_npy(file: IO[bytes], tensors: Mapping[str, Tensor]) -> None:
    arrays = {key: a for name, t in tensors.items() for key, a in _arrays(name, t).items()}
    if len(arrays) != 1:
        raise InvalidArgumentError(
            f".npy holds one array and no LoD, but the result has {', '.join(arrays)}; "
            "save as .npz or .json"
        )
    write_array(file, arrays.popitem()[1], allow_pickle=False)


def _write_json(file: IO[bytes], tensors: Mapping[str, Tensor]) -> None:
    file.write(json.dumps(json_document(tensors), allow_nan=False).encode() + b"\n")
