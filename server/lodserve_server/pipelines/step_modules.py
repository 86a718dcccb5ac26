"""The Python files of one version of a pipeline, as modules that no other pipeline sees.

They are read once, at load, so an import inside a function never sees a later edit. Each version
has a package of its own in sys.modules, where pickle and dataclasses look a module up by name.
"""

import builtins
import importlib.util
import itertools
import os
import site
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, ClassVar

from lodserve_server.pipelines.file_use import USE_GLOBAL, FileUse, start_recording
from lodserve_server.pipelines.text_files import read_bytes
from lodserve_server.pipelines.walking import walk

_numbers = itertools.count()


class StepModules:
    """Runs the files of a pipeline's steps. Their modules are unloaded along with this object."""

    def __init__(self, folder: Path) -> None:
        start_recording()
        self._folder = folder
        self._use = FileUse.of(folder)
        self._packages: dict[Path, _Package] = {}

    def run(self, path: Path) -> ModuleType:
        """Runs a step's file as a new module, as Python runs a script."""
        root, inner = self._folder, Path(os.path.relpath(path.parent, self._folder)).parts
        if not all(map(_is_importable, inner)):
            root, inner = path.parent, ()
        if root not in self._packages:
            self._packages[root] = _Package(root, self._use)
            weakref.finalize(self, self._packages[root].unload).atexit = False
        return self._packages[root].run(path, inner)

    def hidden_siblings(self) -> list[str]:
        """The modules of the folder that were imported by a name which an installed one has."""
        return sorted({name for package in self._packages.values() for name in package.hidden})


class _Package:
    """The modules under one folder. Their names all start with this package's."""

    def __init__(self, root: Path, use: FileUse) -> None:
        self.hidden: set[str] = set()
        self._name = f"lodserve_pipeline_{next(_numbers)}"
        self._sources = _read_sources(root, self._name)
        # A step's siblings lie beside its file, or at the top of the folder.
        self._homes = {self._name}
        self._is_installed: dict[str, bool] = {}
        self._globals: dict[str, object] = {USE_GLOBAL: use}
        _Finder.packages[self._name] = self

    def run(self, path: Path, inner: Sequence[str]) -> ModuleType:
        home = ".".join([self._name, *inner])
        self._homes.add(home)
        # A file without siblings keeps the real builtins, which gettext.install adds to.
        if any(file != path and source for file, source in self._sources.values()):
            self._globals["__builtins__"] = vars(builtins) | {"__import__": self._import}
        # The packages around the file do not run unless the step imports them.
        importlib.import_module(self._name)
        module = ModuleType(f"{self._name}.step-{next(_numbers)}")
        module.__file__, module.__package__ = str(path), home
        sys.modules[module.__name__] = module
        _Loader(module.__name__, path, read_bytes(path), self._globals).exec_module(module)
        return module

    def spec_of(self, name: str) -> ModuleSpec:
        if name not in self._sources:
            # Returning None would let Python look for it in the folder as that is now.
            raise ModuleNotFoundError(f"No module named {name.partition('.')[2]!r}", name=name)
        path, source = self._sources[name]
        loader = _Loader(name, path, source, self._globals)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        return spec

    def unload(self) -> None:
        del _Finder.packages[self._name]
        for name in list(sys.modules):
            if name.partition(".")[0] == self._name:
                module = sys.modules.pop(name)
                # Functions and their globals form a cycle, which gc.freeze would keep alive.
                if getattr(module, USE_GLOBAL, None):
                    vars(module).clear()
        self._sources.clear()
        self._globals.clear()

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The `__import__` of these modules, which gives a sibling's name its package."""
        top = name.partition(".")[0]
        # Compiled code passes an empty list, and then looks in sys.modules under the plain name.
        home = None if level or fromlist == [] else self._home_of(top, globals or {})
        if home is None:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = builtins.__import__(f"{home}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{home}.{top}"]

    def _home_of(self, top: str, importer: Mapping[str, Any]) -> str | None:
        """The package that holds the sibling named `top`, or None if it is no sibling."""
        home = importer.get("__package__") or self._name
        while home and not (home in self._homes and f"{home}.{top}" in self._sources):
            home = home.rpartition(".")[0]
        if not home:
            return None
        if top not in self._is_installed:
            self._is_installed[top] = _is_installed(top)
        if not self._is_installed[top]:
            return home
        path, source = self._sources[f"{home}.{top}"]
        if source and str(path) != importer.get("__file__"):
            self.hidden.add(top)
        return None


class _Finder(MetaPathFinder):
    packages: ClassVar[dict[str, _Package]] = {}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package = self.packages.get(name.partition(".")[0])
        return package.spec_of(name) if package else None


class _Loader(SourceFileLoader):
    """Compiles the source that it was given, and writes no cache."""

    def __init__(self, name: str, path: Path, source: bytes, preset: Mapping[str, object]) -> None:
        super().__init__(name, str(path))
        self._source = source
        self._preset = preset

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._preset)
        exec(self.get_code(module.__name__), vars(module))


def _read_sources(root: Path, package: str) -> dict[str, tuple[Path, bytes]]:
    """Returns the path and the source of each module, by its full name."""
    names = list(walk(root, enters=lambda name: _is_importable(name.rpartition("/")[2])))
    # Compiled code cannot be loaded twice, so a package that holds some is left to sys.path.
    compiled = {name.split("/")[0] for name in names if name.endswith(tuple(EXTENSION_SUFFIXES))}
    sources = {package: (root / "__init__.py", b"")}
    files = [n for n in names if n.endswith(".py") and n.split("/")[0] not in compiled]
    # As in Python, a package hides a module of its name, and a module hides a plain folder.
    for file in sorted(files, key=lambda name: name.endswith("/__init__.py")):
        *folders, stem = file.removesuffix(".py").split("/")
        for depth in range(1, len(folders) + 1):
            empty = (root.joinpath(*folders[:depth], "__init__.py"), b"")
            sources.setdefault(".".join([package, *folders[:depth]]), empty)
        if file != "__init__.py" and _is_importable(stem):
            name = ".".join([package, *folders, stem]).removesuffix(".__init__")
            with suppress(OSError):
                sources[name] = (root / file, (root / file).read_bytes())
    return sources


def _is_importable(name: str) -> bool:
    return "." not in name


def _is_installed(name: str) -> bool:
    """Ignores the rest of sys.path, which differs between a server and a program."""
    if name in sys.stdlib_module_names or name.partition("_")[0] == "lodserve":
        return True
    return bool(PathFinder.find_spec(name, [*site.getsitepackages(), site.getusersitepackages()]))


sys.meta_path.insert(0, _Finder())
