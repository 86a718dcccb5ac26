"""Keeps the catalog in step with the pipelines folder."""

import asyncio
import gc
import logging
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_server.calls.catalog import Catalog
from lodserve_server.logs import fields
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.scope import Resources

log = logging.getLogger(__name__)

# Loads take turns, to spare memory. One that takes longer than this goes on beside the next.
_FIRST_TURN_SECONDS = 60.0
_TURN_SECONDS = 2.0

_LONGEST_ERROR = 2000
_MOST_FILES = 1000
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/'"]+/)+""")

_Fingerprint = frozenset[tuple[str, int, int, int]]

# asyncio's own executor adds a thread whenever two jobs happen to overlap, and never retires it.
_scanner = ThreadPoolExecutor(1, "lodserve-scan")


@dataclass
class PipelineState:
    name: str
    loaded_at: float | None = None  # Unix time; None while no version serves.
    error: str = ""  # Why the folder as it now stands does not serve.
    tried: _Fingerprint | None = None
    sized_for: Resources | None = None  # If the serving version has threads of its own.


class Watcher:
    """Polls, because change notifications miss network and container volumes."""

    def __init__(self, root: Path, resources: Resources, catalog: Catalog) -> None:
        self.states: dict[str, PipelineState] = {}
        self._root = root.absolute()
        self._resources = resources
        self._catalog = catalog
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._outgrown = asyncio.Event()

    async def load_all(self) -> None:
        try:
            found = self._scan()
        except OSError as error:
            raise InvalidArgumentError(f"--pipelines {self._root}: {error.strerror}") from None
        if (self._root / FILE_NAME).exists():
            raise InvalidArgumentError(
                f"--pipelines {self._root} is itself a pipeline; name the folder that holds it"
            )
        for name, fingerprint in sorted(found.items()):
            await self._load(name, fingerprint, _FIRST_TURN_SECONDS)

    def grant(self, resources: Resources) -> None:
        self._resources = resources
        self._outgrown.set()

    async def follow_grants(self) -> NoReturn:
        """ONNX Runtime fixes a model's threads and their cores when it loads, so this reloads."""
        while True:
            await self._outgrown.wait()
            self._outgrown.clear()
            for name, state in list(self.states.items()):
                if state.sized_for is None or state.sized_for is self._resources:
                    continue
                now = await asyncio.wrap_future(_scanner.submit(_fingerprint, self._root / name))
                if now == state.tried and name in self.states and name not in self._loads:
                    await self._load(name, now, _TURN_SECONDS)

    async def watch(self, interval: float) -> NoReturn:
        """Acts on a change once two scans in a row agree, as a copy may be under way."""
        before: Mapping[str, _Fingerprint | None]
        before = {name: state.tried for name, state in self.states.items()}
        while True:
            await asyncio.sleep(interval)
            try:
                found = await asyncio.wrap_future(_scanner.submit(self._scan))
                await self._follow(found, before)
                before = found
            except OSError as error:
                log.error("cannot read the pipelines folder", extra=fields(error=error.strerror))
            except Exception:
                log.exception("cannot follow the pipelines folder")

    async def _follow(
        self, found: Mapping[str, _Fingerprint], before: Mapping[str, _Fingerprint | None]
    ) -> None:
        for name in sorted({*found, *self.states}):
            if found.get(name) != before.get(name):
                continue
            if name not in found:
                self._remove(name)
            elif name not in self.states or found[name] != self.states[name].tried:
                await self._load(name, found[name], _TURN_SECONDS)

    def _scan(self) -> dict[str, _Fingerprint]:
        """A known folder counts even without its pipeline.toml, which may be about to return."""
        return {
            folder.name: _fingerprint(folder)
            for folder in self._root.iterdir()
            if not folder.name.startswith(".")
            and folder.name.isprintable()
            and os.path.exists(folder if folder.name in self.states else folder / FILE_NAME)  # noqa: PTH110
        }

    async def _load(self, name: str, fingerprint: _Fingerprint, patience: float) -> None:
        state = self.states.setdefault(name, PipelineState(name))
        state.tried = fingerprint
        self._abandon_load(name)
        load = self._loads[name] = asyncio.create_task(self._install(state))
        await asyncio.wait([load], timeout=patience)
        if self._loads.get(name) is load:
            state.error = f"{name}: still loading after {patience:g} s"
            log.warning("pipeline is slow to load", extra=fields(pipeline=name))
            if state.loaded_at is None:
                self._catalog.mark_broken(name)

    def _abandon_load(self, name: str) -> None:
        """Nothing can stop its thread, but what that makes is thrown away."""
        if load := self._loads.pop(name, None):
            load.cancel()

    async def _install(self, state: PipelineState) -> None:
        name, resources = state.name, self._resources
        folder = self._root / name
        # A thread of its own: loads that hang would use up shared ones, or the workers.
        thread = ThreadPoolExecutor(1)
        try:
            pipeline = await asyncio.wrap_future(thread.submit(_proven, folder, resources))
            now = await asyncio.wrap_future(_scanner.submit(_fingerprint, folder))
        except Exception as error:  # No thread could be started.
            pipeline = error
        finally:
            thread.shutdown(wait=False)
        del self._loads[name]
        if isinstance(pipeline, BaseException):
            self._report(state, pipeline)
            # The traceback is in a cycle that holds the models, and an idle server collects none.
            asyncio.get_running_loop().call_soon(gc.collect)
            return
        if now != state.tried and state.loaded_at:
            state.tried = None  # The next scans will tell.
            return
        self._catalog.install(pipeline)
        state.error, state.loaded_at = "", time.time()
        state.sized_for = resources if pipeline.latency else None
        if resources is not self._resources:
            self._outgrown.set()
        log.info("pipeline loaded", extra=fields(pipeline=name))
        if name in BY_ANY_NAME:
            log.warning("pipeline hides the operator of its name", extra=fields(pipeline=name))

    def _report(self, state: PipelineState, error: BaseException) -> None:
        """Clients see the state's error, so it names no folder of this machine."""
        text = str(error) if isinstance(error, LodserveError) else f"{state.name}: {error!r}"
        for root in (self._root, os.path.realpath(self._root)):
            text = text.replace(f"{root}{os.sep}", "")
        text = _ABSOLUTE_FOLDERS.sub("", text[:_LONGEST_ERROR])
        state.error = text.encode(errors="replace").decode()  # Status carries only UTF-8.
        facts = fields(
            pipeline=state.name, error=state.error, old_version_serves=bool(state.loaded_at)
        )
        cause = error.__cause__ if isinstance(error, LodserveError) else error
        log.error("pipeline failed to load", exc_info=cause, extra=facts)
        if state.loaded_at is None:
            self._catalog.mark_broken(state.name)

    def _remove(self, name: str) -> None:
        self._abandon_load(name)
        del self.states[name]
        self._catalog.remove(name)
        log.info("pipeline removed", extra=fields(pipeline=name))


def _proven(folder: Path, resources: Resources) -> Pipeline | BaseException:
    """Returns its error, since a future gives some, such as StopIteration, a meaning of its own."""
    with suppress(OSError):  # A model's threads inherit the name, which `top -H` shows.
        Path("/proc/thread-self/comm").write_text("lodserve-model")
    try:
        pipeline = load_pipeline(folder, resources)
        dry_run(pipeline)
    except BaseException as error:  # A Rust library's panic is no Exception.
        return error
    return pipeline


def _fingerprint(folder: Path) -> _Fingerprint:
    """Skips hidden files, which editors and rsync make, and Python's caches."""
    files: set[tuple[str, int, int, int]] = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in names:
            if not name.startswith("."):
                with suppress(OSError):
                    facts = Path(parent, name).stat()
                    files.add((f"{parent}/{name}", facts.st_ino, facts.st_size, facts.st_ctime_ns))
        if len(files) > _MOST_FILES:
            break
    return frozenset(files)
