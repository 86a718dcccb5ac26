"""Writes the winners into a pipeline's folder, and takes them out again."""

import codecs
import hashlib
import json
import os
import re
import shutil
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.tuning.step_keys import NEUTRAL, TUNED_KEYS, Keys, model_steps, with_keys
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.text_files import read_bytes, read_text
from lodserve_server.runtimes.registry import default_runtime

# A hidden file causes no reload, and is no part of the pipeline's version.
RECORD = ".tune.json"
_TUNED_NAME = re.compile(r"\.tuned-[a-z0-9-]+\.\w+$")
_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    b"": "utf-8",
}


@dataclass
class _Record:
    before: str  # The text without the work of `tune`.
    after: str  # The text as `tune` left it.
    files: dict[str, str] = field(default_factory=dict)  # Each new file, and its original model.


class TunedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        read_text(path / FILE_NAME)  # This explains what is wrong with an encoding.
        self._raw = read_bytes(path / FILE_NAME)
        self._mark = next(mark for mark in _ENCODINGS if self._raw.startswith(mark))
        text = self._raw[len(self._mark) :].decode(_ENCODINGS[self._mark])
        self._ends_lines_with_cr = "\r" in text and "\n" not in text
        self.text = re.sub(r"\r(?!\n)", "\n", text)
        self._record = self._read_record()

    def _read_record(self) -> _Record:
        try:
            record = _Record(**json.loads((self.path / RECORD).read_bytes()))
            model_steps(record.before), model_steps(record.after), dict(record.files)
        except FileNotFoundError:
            return _Record(self.text, self.text)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InvalidArgumentError(
                f"cannot read {self.path / RECORD}: {error}; delete it to start afresh"
            ) from None
        return record

    def untuned(self) -> tuple[str, list[str]]:
        """The text without the work of `tune`, and the steps that the user has since set anew."""
        record, text, kept = self._record, self.text, []
        if text == record.after:
            return record.before, []
        try:
            now = model_steps(text)
        except (tomllib.TOMLDecodeError, KeyError, TypeError, AttributeError):
            raise InvalidArgumentError(f"{FILE_NAME} is broken; see `lodserve check`") from None
        before, after = model_steps(record.before), model_steps(record.after)
        for name, keys in now.items():
            # A step that was renamed or copied still has the keys that `tune` wrote.
            was = name if name in after else next((n for n in after if after[n] == keys), None)
            if was is None or before[was] == after[was]:
                continue
            changed = [key for key in TUNED_KEYS if before[was].get(key) != after[was].get(key)]
            if keys == after[was]:
                old = {key: before[was].get(key) for key in changed}
                text = with_keys(text, name, old, record.before if was == name else "")
            elif keys != before[was]:
                kept.append(name)  # These keys depend on each other, so none is put back.
        return text, kept

    def original_model(self, name: str) -> str:
        """The model that a file of `tune` was made from. A copied folder may lack the record."""
        original = self._record.files.get(name) or _TUNED_NAME.sub(".onnx", name)
        if original != name and not (self.path / original.replace("\\", "/")).is_file():
            raise InvalidArgumentError(f"{name} was made from {original}, which is missing")
        return original

    def write(self, winners: Mapping[str, Keys], made: Mapping[str, Sequence[Path]]) -> None:
        """`made` has a step's new files. Its key `model` names the first of them."""
        before, _ = self.untuned()
        after, files, sources = before, dict[str, Path](), dict[str, str]()
        for step, keys in winners.items():
            if new := made.get(step):
                original = self.original_model(model_steps(before)[step]["model"])
                names = _names_for(new, original)
                files |= dict(zip(names, new, strict=True))
                sources |= dict.fromkeys(names, original)
                keys = keys | {"model": names[0]}
            after = with_setting(after, step, keys)
        self._replace(_Record(before, after, self._record.files | sources), files)

    def undo(self) -> list[str]:
        """Returns the steps that stay as they are."""
        if not (self.path / RECORD).exists():
            raise InvalidArgumentError(f"there is nothing to undo: {self.path} has no {RECORD}")
        text, kept = self.untuned()
        for keys in model_steps(self.text).values():
            self.original_model(keys["model"])
        self._replace(_Record(text, text, self._record.files), {})
        return kept

    def _replace(self, record: _Record, files: Mapping[str, Path]) -> None:
        """At every moment, pipeline.toml is whole and names only files that are whole."""
        toml = self.path / FILE_NAME
        if read_bytes(toml) != self._raw:
            raise InvalidArgumentError(f"{FILE_NAME} changed meanwhile, so nothing was written")
        unused = [n for n in record.files if Path(n).stem not in record.before + record.after]
        record.files = {name: made for name, made in record.files.items() if name not in unused}
        text = record.after.replace("\n", "\r") if self._ends_lines_with_cr else record.after
        contents: dict[Path, Path | bytes] = {self.path / name: files[name] for name in files}
        if has_record := record.before != record.after or record.files:
            contents[self.path / RECORD] = json.dumps(asdict(record), indent=2).encode()
        if record.after != self.text:
            contents[toml.resolve()] = self._mark + text.encode(_ENCODINGS[self._mark])
        try:
            _put(contents, like=toml)
            for name in [*unused, *[RECORD] * (not has_record)]:
                (self.path / Path(name).name).unlink(missing_ok=True)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write to {self.path}: {error.strerror}") from None


def with_setting(text: str, step: str, keys: Keys) -> str:
    """Gives a step exactly this setting. A key that it no longer needs stays, with its comment."""
    neutral = NEUTRAL | {"runtime": default_runtime(Path(keys["model"]))}
    given = model_steps(text)[step]
    wanted = {key: keys.get(key, neutral.get(key)) for key in TUNED_KEYS}
    needed = {k: value for k, value in wanted.items() if k in given or value != neutral[k]}
    return with_keys(text, step, needed)


def _names_for(files: Sequence[Path], original: str) -> list[str]:
    """A name holds a digest, so that no file that a server is loading gets other content."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    stem = Path(original.replace("\\", "/")).stem
    return [f"{stem}.tuned-{f.stem}-{digest.hexdigest()[:8]}{f.suffix}" for f in files]


def _put(contents: Mapping[Path, Path | bytes], like: Path) -> None:
    """Stages every file before it renames any, so that a full disk changes nothing."""
    staged = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in contents}
    facts = like.stat()
    try:
        for path, content in contents.items():
            if isinstance(content, Path):
                shutil.copyfile(content, staged[path])
            else:
                staged[path].write_bytes(content)
            with staged[path].open("rb") as file:
                os.fsync(file.fileno())
            # The server may run as another user, who can read pipeline.toml.
            shutil.copymode(like, staged[path])
            with suppress(OSError):
                os.chown(staged[path], facts.st_uid, facts.st_gid)
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink()
