"""A pipeline's folder: which of its files count, whether they have changed, and their digest."""

import hashlib
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.pipelines.file_use import FileUse
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.text_files import read_text
from lodserve_server.pipelines.walking import walk
from lodserve_server.runtimes.opening import weight_files

# The inode, size and change time of each file, by its relative name.
Stamps = dict[str, tuple[int, int, int]]

# The keys of a step or an attribute that name a file.
_FILE_KEYS = ("model", "python", "labels", "tokenizer")
_MOST_FILES = 5000
_FIRST_ATTEMPTS = 3
_VERSION_DIGITS = 12
_NUMBERS = re.compile(r"[0-9a-f-]*\d[0-9a-f-]*")


class FilesChangedError(InvalidArgumentError):
    """A load may have read a mix of old and new files."""

    def __init__(self, folder: Path, names: Set[str], stamps: Stamps) -> None:
        super().__init__(f"{folder.name}: {listed(names)} changed during the load")
        self.names = names
        self.stamps = stamps


class PipelineFolder:
    """Every visible file counts, as a step may read any, except those that the steps write.

    Python's own writes are recorded. For those of compiled code and child processes, a file that
    changes during two loads in a row is taken to be an output.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []  # About the folder as the last scan saw it.
        self._use = FileUse.of(path)
        self._named: tuple[Stamps | None, tuple[str, ...]] = (None, ())
        self._models: dict[str, str | None] = {}  # Each has the runtime that its step names.
        self._weights: tuple[Stamps | None, set[str]] = (None, set())
        # These hold patterns: of the files that changed during the last load, and the last two.
        self._changed_once: set[str] = set()
        self._changed_twice: set[str] = set()

    def scan(self) -> Stamps:
        """Stamps the files, but for those that Python code is known to write."""
        is_written, nested, written = self._is_written(), nested_pipelines(self.path), set[str]()

        def enters(name: str) -> bool:
            if os.path.exists(self.path / name / FILE_NAME):  # noqa: PTH110
                nested.add(name)
            return name not in nested

        def counts(name: str) -> bool:
            if is_output := is_written(name):
                written.add(pattern(name))
            return not is_output

        named = [*self._named_files(), *self._weight_files()]
        found = list(islice(filter(counts, walk(self.path, enters)), _MOST_FILES))
        read = (n for n in self._use.inputs() if not re.search(r"(^|/)(\.|__pycache__)", n))
        stamps = self._stamp([*found, *filter(counts, named), *read])
        self.warnings = _warnings(
            nested={each for each in nested if not any(n.startswith(f"{each}/") for n in stamps)},
            written=written | self._changed_twice,
            is_cut=len(found) == _MOST_FILES,
        )
        return stamps

    def changes(self, old: Stamps, new: Stamps, ignored: Set[str] = frozenset()) -> set[str]:
        """The files that count and differ. `ignored` has patterns, and hides no needed file."""
        names = {name for name, _ in old.items() ^ new.items()}
        return self._counted(names, ignored | self._changed_twice) if names else names

    def is_named(self, name: str) -> bool:
        """Whether pipeline.toml names the file, or the model whose weights it holds."""
        return name in self._named[1] or name in self._weights[1]

    def load(
        self, load: Callable[[], Pipeline], stamps: Stamps, ignored: Set[str] = frozenset()
    ) -> Pipeline:
        """Calls `load` and sets the version. The files must stay as `stamps` has them."""
        self._use.begin_load()
        place = _lstat(self.path)
        try:
            pipeline = load()
        except Exception:
            self._learn(stamps, self.scan(), ignored, kept=self._changed_twice)
            raise
        counted = self._counted(stamps, ignored)
        digests = {name: _digest(self.path / name) for name in counted}
        now = self.scan()
        if _was_moved(place, _lstat(self.path)):
            raise FilesChangedError(self.path, {FILE_NAME}, now)
        self._learn(stamps, now, ignored, kept=set())
        if changed := self.changes(stamps, now, ignored):
            raise FilesChangedError(self.path, changed, now)
        pipeline.version = _version(
            {n: digests[n] for n in self._counted(counted, self._changed_twice)}
        )
        return pipeline

    def load_first(
        self, load: Callable[[], Pipeline], ignored: Set[str] = frozenset()
    ) -> tuple[Pipeline, Stamps]:
        """Like `load`, where no other version can serve instead, so it does not give up."""
        for _ in range(_FIRST_ATTEMPTS):
            stamps = self.scan()
            try:
                return self.load(load, stamps, ignored), stamps
            except FilesChangedError as error:
                changed = error.names
        stamps, pipeline = self.scan(), load()
        counted = self._counted(stamps, ignored | self._changed_twice) - changed
        pipeline.version = _version({name: _digest(self.path / name) for name in counted})
        pipeline.findings.warn(f"its version leaves out {listed(changed)}, which kept changing")
        return pipeline, stamps

    def _learn(self, old: Stamps, new: Stamps, ignored: Set[str], kept: set[str]) -> None:
        """Takes note of the files that a load changed, unless someone else was changing files."""
        changed = self._counted({name for name, _ in old.items() ^ new.items()}, ignored)
        if not any(map(self._is_needed(), changed)):
            patterns = set(map(pattern, changed)) | kept
            self._changed_twice, self._changed_once = patterns & self._changed_once, patterns

    def _counted(self, names: Iterable[str], ignored: Set[str]) -> set[str]:
        is_written, is_needed = self._is_written(), self._is_needed()
        kept = (name for name in names if not is_written(name))
        return {name for name in kept if is_needed(name) or pattern(name) not in ignored}

    def _is_needed(self) -> Callable[[str], bool]:
        read = self._use.inputs()
        return lambda name: name in read or name.endswith(".py") or self.is_named(name)

    def _is_written(self) -> Callable[[str], bool]:
        """An earlier process may have left outputs too, whose names differ only in numbers."""
        outputs, is_needed = self._use.outputs(), self._is_needed()
        patterns = set(map(pattern, outputs))
        return lambda name: (
            bool(outputs)
            and (name in outputs or (pattern(name) in patterns and not is_needed(name)))
        )

    def _named_files(self) -> tuple[str, ...]:
        """A file that pipeline.toml names counts even if it is hidden or outside the folder."""
        if (stamps := self._stamp([FILE_NAME])) != self._named[0]:
            names, models = [FILE_NAME], {}
            # Loading reports what is wrong with the file.
            with suppress(InvalidArgumentError, ValueError, RecursionError, AttributeError):
                document = tomllib.loads(read_text(self.path / FILE_NAME) if stamps else "")
                attrs = [a for a in document.get("attrs", {}).values() if isinstance(a, dict)]
                for step in [*document.get("steps", {}).values(), *attrs]:
                    files = {
                        key: os.path.normpath(step[key].replace("\\", "/").partition(":")[0])
                        for key in _FILE_KEYS
                        if key in step.keys()  # noqa: SIM118  A step may be no table.
                    }
                    names += files.values()
                    if "model" in files:
                        models[files["model"]] = step.get("runtime")
            self._named, self._models = (stamps, tuple(names)), models
        return self._named[1]

    def _weight_files(self) -> set[str]:
        """A runtime may read a model to find its weights, so it is asked once for each change."""
        models = self._models
        if (stamps := self._stamp([FILE_NAME, *models])) != self._weights[0]:
            names, unknown = set(), stamps.keys() & models.keys()
            for name in list(unknown):
                # Loading reports what is wrong with the model, or with a plug-in.
                with suppress(Exception):
                    for file in weight_files(model := self.path / name, models[name]):
                        beside = Path(name).parent / file.relative_to(model.parent)
                        names.add(os.path.normpath(beside))
                    unknown.remove(name)
            # A runtime may refuse a model whose weights are yet to come, so it is asked again.
            self._weights = (None if unknown else stamps, names)
        return self._weights[1]

    def _stamp(self, names: Iterable[str]) -> Stamps:
        stamps = {}
        for name in names:
            with suppress(OSError, ValueError):
                facts = (self.path / name).stat()
                if stat.S_ISREG(facts.st_mode):
                    stamps[name] = (facts.st_ino, facts.st_size, facts.st_ctime_ns)
        return stamps


def nested_pipelines(folder: Path) -> set[str]:
    """Finds what `mv`, `cp` and `ln` leave when their target is a folder, hidden or not."""
    with suppress(OSError), os.scandir(folder) as entries:
        # Names with two dots belong to a Kubernetes volume.
        others = (entry for entry in entries if not entry.name.startswith(".."))
        return {entry.name for entry in others if _is_pipeline(entry, folder.parent)}
    return set()


def pattern(name: str) -> str:
    """A file's name with a star for each number, date or hexadecimal id in it."""
    return _NUMBERS.sub("*", name)


def listed(names: Set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (" and more" if len(names) > 3 else "")


def _warnings(nested: Set[str], written: Set[str], *, is_cut: bool) -> list[str]:
    warnings = [
        f"{name} is another pipeline inside this one's folder, and is not served; to replace a "
        "folder, use `mv -T` or `ln -sfT`, since plain `mv`, `cp` and `ln` write into it"
        for name in sorted(nested)
    ]
    if written:
        warnings.append(
            f"it writes {listed(written)} into its own folder; such a file causes no reload and "
            "is no part of the version, but belongs outside the folder"
        )
    if is_cut:
        warnings.append(f"only the first {_MOST_FILES} files of its folder are watched")
    return warnings


def _is_pipeline(entry: os.DirEntry[str], root: Path) -> bool:
    """A link that was meant for `root` may lead to a pipeline only from there."""
    places = [Path(entry)] if entry.is_symlink() or entry.is_dir() else []
    if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
        places = [root / Path(entry).readlink()]
    return any(os.path.exists(place / FILE_NAME) for place in places)  # noqa: PTH110


def _lstat(path: Path) -> os.stat_result | None:
    with suppress(OSError):
        return path.lstat()
    return None


def _was_moved(old: os.stat_result | None, new: os.stat_result | None) -> bool:
    """A swap that is rolled back leaves its mark only on the folder, or on the link to it."""
    if not (old and new) or old.st_ino != new.st_ino:
        return True
    # A new file in the folder changes both times, and a rename only the change time.
    is_renamed = stat.S_ISLNK(new.st_mode) or old.st_mtime_ns == new.st_mtime_ns
    return is_renamed and old.st_ctime_ns != new.st_ctime_ns


def _digest(path: Path) -> bytes:
    """A file that cannot be read cannot change an answer either."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""


def _version(digests: dict[str, bytes]) -> str:
    parts = (os.fsencode(name) + b"\0" + digest for name, digest in sorted(digests.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:_VERSION_DIGITS]
