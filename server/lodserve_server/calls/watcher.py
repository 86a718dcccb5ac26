"""Loads, reloads and removes pipelines as their folders change."""

import asyncio
import gc
import logging
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import InvalidArgumentError, LodserveError, OverloadedError
from lodserve_server.calls.catalog import Catalog
from lodserve_server.logs import fields
from lodserve_server.overload.working_memory import WorkingMemory
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.proving import load_and_prove
from lodserve_server.pipelines.scope import Resources

log = logging.getLogger(__name__)

# Pipelines load one at a time, to save memory. When a load takes longer than this, the next one
# starts beside it.
_STARTUP_WAIT_SECONDS = 60.0
_RELOAD_WAIT_SECONDS = 2.0

_MAX_ERROR_LENGTH = 2000
_MAX_FILES = 1000
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/'"]+/)+""")

# A fingerprint holds the path, inode, size and change time of each file in a folder.
_Fingerprint = frozenset[tuple[str, int, int, int]]

# Scans get one thread of their own, because asyncio's executor adds a thread whenever two jobs
# overlap and never retires it.
_scanner = ThreadPoolExecutor(1, "lodserve-scan")


@dataclass
class PipelineState:
    """What is known about one pipeline's folder and the version that serves."""

    name: str
    loaded_at: float | None = None  # Unix time; None while no version serves.
    error: str = ""  # Why the folder's current files did not load.
    warnings: list[str] = field(default_factory=list)
    # The files of the last attempt to load.
    tried: _Fingerprint | None = None
    # The resources that the serving version sized its threads for; None if it has no threads.
    sized_for: Resources | None = None


class Watcher:
    """Keeps the catalog up to date with the pipelines folder.

    It polls the folder, because change notifications do not work on all network and container
    volumes.
    """

    def __init__(
        self, root: Path, resources: Resources, catalog: Catalog, memory: WorkingMemory
    ) -> None:
        self.states: dict[str, PipelineState] = {}
        self._root = root.absolute()
        self._resources = resources
        self._catalog = catalog
        self._memory = memory
        self._loads: dict[str, asyncio.Task[None]] = {}
        self._resources_changed = asyncio.Event()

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
            await self._load(name, fingerprint, _STARTUP_WAIT_SECONDS)

    def grant(self, resources: Resources) -> None:
        """Sets the resources that pipelines get from now on, after the core plan has changed."""
        self._resources = resources
        self._resources_changed.set()

    async def follow_grants(self) -> NoReturn:
        """Reloads each pipeline whose threads were sized for an earlier core plan.

        ONNX Runtime fixes a model's threads and their cores when it loads the model.
        """
        while True:
            await self._resources_changed.wait()
            self._resources_changed.clear()
            for name, state in list(self.states.items()):
                if state.sized_for is None or state.sized_for is self._resources:
                    continue
                now = await asyncio.wrap_future(_scanner.submit(_fingerprint, self._root / name))
                if now == state.tried and name in self.states and name not in self._loads:
                    await self._load(name, now, _RELOAD_WAIT_SECONDS)

    async def watch(self, interval: float) -> NoReturn:
        """Applies a change once two scans in a row agree, because a copy may be under way."""
        before: Mapping[str, _Fingerprint | None]
        before = {name: state.tried for name, state in self.states.items()}
        while True:
            await asyncio.sleep(interval)
            try:
                found = await asyncio.wrap_future(_scanner.submit(self._scan))
                await self._apply_changes(found, before)
                before = found
            except OSError as error:
                log.error("cannot read the pipelines folder", extra=fields(error=error.strerror))
            except Exception:
                log.exception("cannot follow the pipelines folder")

    async def _apply_changes(
        self, found: Mapping[str, _Fingerprint], before: Mapping[str, _Fingerprint | None]
    ) -> None:
        for name in sorted({*found, *self.states}):
            if found.get(name) != before.get(name):
                continue
            if name not in found:
                self._remove(name)
            elif name not in self.states or found[name] != self.states[name].tried:
                await self._load(name, found[name], _RELOAD_WAIT_SECONDS)

    def _scan(self) -> dict[str, _Fingerprint]:
        """Returns the fingerprint of each pipeline's folder.

        A known folder is listed even without its pipeline.toml, since that file may be in the
        middle of being replaced.
        """
        return {
            folder.name: _fingerprint(folder)
            for folder in self._root.iterdir()
            if not folder.name.startswith(".")
            and folder.name.isprintable()
            and os.path.exists(folder if folder.name in self.states else folder / FILE_NAME)  # noqa: PTH110
        }

    async def _load(self, name: str, fingerprint: _Fingerprint, wait_seconds: float) -> None:
        state = self.states.setdefault(name, PipelineState(name))
        state.tried = fingerprint
        self._abandon_load(name)
        load = self._loads[name] = asyncio.create_task(self._install(state))
        await asyncio.wait([load], timeout=wait_seconds)
        if self._loads.get(name) is load:
            state.error = f"{name}: still loading after {wait_seconds:g} s"
            log.warning("pipeline is slow to load", extra=fields(pipeline=name))
            if state.loaded_at is None:
                self._catalog.mark_broken(name)

    def _abandon_load(self, name: str) -> None:
        """Discards the result of a load in progress. Its thread cannot be stopped, and runs on."""
        if load := self._loads.pop(name, None):
            load.cancel()

    async def _install(self, state: PipelineState) -> None:
        name, resources = state.name, self._resources
        folder = self._root / name
        # Each load gets its own thread, because loads that hang would use up a shared pool.
        thread = ThreadPoolExecutor(1)
        try:
            pipeline = await asyncio.wrap_future(
                thread.submit(_load_and_dry_run, folder, resources, self._memory)
            )
            now = await asyncio.wrap_future(_scanner.submit(_fingerprint, folder))
        except Exception as error:  # No thread could be started.
            pipeline = error
        finally:
            thread.shutdown(wait=False)
        del self._loads[name]
        if isinstance(pipeline, BaseException):
            self._record_failure(state, pipeline)
            if isinstance(pipeline, OverloadedError):
                state.tried = None  # Calls held the memory that it needs, so it is tried again.
            # The traceback is in a reference cycle that holds the models. An idle server never runs
            # the collector, so run it now.
            asyncio.get_running_loop().call_soon(gc.collect)
            return
        if now != state.tried and state.loaded_at:
            # The files changed during the load, so keep the old version and load again later.
            state.tried = None
            return
        self._catalog.install(pipeline)
        state.error, state.loaded_at = "", time.time()
        state.sized_for = resources if pipeline.latency else None
        if resources is not self._resources:
            self._resources_changed.set()
        log.info("pipeline loaded", extra=fields(pipeline=name))
        state.warnings = [self._for_clients(text) for text in pipeline.findings.warnings]
        for warning in state.warnings:
            log.warning("pipeline has a warning", extra=fields(pipeline=name, warning=warning))
        if name in BY_ANY_NAME:
            log.warning("pipeline hides the operator of its name", extra=fields(pipeline=name))

    def _record_failure(self, state: PipelineState, error: BaseException) -> None:
        """Logs a failed load and keeps its error for Status."""
        text = str(error) if isinstance(error, LodserveError) else f"{state.name}: {error!r}"
        state.error = self._for_clients(text)
        facts = fields(
            pipeline=state.name, error=state.error, old_version_serves=bool(state.loaded_at)
        )
        cause = error.__cause__ if isinstance(error, LodserveError) else error
        log.error("pipeline failed to load", exc_info=cause, extra=facts)
        if state.loaded_at is None:
            self._catalog.mark_broken(state.name)

    def _for_clients(self, text: str) -> str:
        """Clients can read errors and warnings, so this removes the machine's folder names."""
        for root in (self._root, os.path.realpath(self._root)):
            text = text.replace(f"{root}{os.sep}", "")
        text = _ABSOLUTE_FOLDERS.sub("", text[:_MAX_ERROR_LENGTH])
        return text.encode(errors="replace").decode()  # Status carries only UTF-8.

    def _remove(self, name: str) -> None:
        self._abandon_load(name)
        del self.states[name]
        self._catalog.remove(name)
        log.info("pipeline removed", extra=fields(pipeline=name))


def _load_and_dry_run(
    folder: Path, resources: Resources, memory: WorkingMemory
) -> Pipeline | BaseException:
    """Returns the pipeline, or the error that it failed with.

    The error is not raised, because a future treats some errors specially, such as StopIteration.
    """
    with suppress(OSError):  # A model's threads inherit the name, which `top -H` shows.
        Path("/proc/thread-self/comm").write_text("lodserve-model")
    try:
        with memory.for_load() as reservation:
            return load_and_prove(folder, resources, reservation)
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        return error


def _fingerprint(folder: Path) -> _Fingerprint:
    """Ignores Python's caches, and the hidden files that editors and rsync create."""
    files: set[tuple[str, int, int, int]] = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in names:
            if not name.startswith("."):
                with suppress(OSError):
                    stat = Path(parent, name).stat()
                    files.add((f"{parent}/{name}", stat.st_ino, stat.st_size, stat.st_ctime_ns))
        if len(files) > _MAX_FILES:
            break
    return frozenset(files)
