"""Loads, reloads and removes pipelines as their folders change."""

import asyncio
import gc
import logging
import os
import re
import threading
import time
import traceback
from collections.abc import Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import InvalidArgumentError, LodserveError, OverloadedError
from lodserve_server.calls.catalog import Catalog
from lodserve_server.logs import fields
from lodserve_server.overload.load_grant import LoadGrant
from lodserve_server.overload.working_memory import WorkingMemory
from lodserve_server.pipelines.folder import (
    FilesChangedError,
    PipelineFolder,
    Stamps,
    listed,
    nested_pipelines,
    pattern,
)
from lodserve_server.pipelines.loading import FILE_NAME
from lodserve_server.pipelines.memory import Footprint
from lodserve_server.pipelines.pipeline import Pipeline
from lodserve_server.pipelines.proving import load_and_prove
from lodserve_server.pipelines.scope import Resources

log = logging.getLogger(__name__)

# Pipelines load one at a time, to save memory. When a load takes longer than this, the next one
# starts beside it.
_STARTUP_WAIT_SECONDS = 60.0
_RELOAD_WAIT_SECONDS = 2.0

# A file that changes in this many scans in a row no longer holds up a reload, unless it is needed.
_MOST_UNSETTLED_SCANS = 10
# A load may itself change a file that it reads, so it is not repeated for ever.
_MOST_DISCARDED_LOADS = 5

_MAX_ERROR_LENGTH = 2000
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/'"]+/)+""")

# Scans get one thread of their own, because asyncio's executor adds a thread whenever two jobs
# overlap and never retires it.
_scanner = ThreadPoolExecutor(1, "lodserve-scan")


@dataclass
class PipelineState:
    """What is known about one pipeline's folder and the version that serves."""

    name: str
    folder: PipelineFolder
    loaded_at: float | None = None  # Unix time; None while no version serves.
    version: str = ""
    footprint: Footprint = field(default_factory=Footprint)
    error: str = ""  # Why the folder's current files did not load.
    findings: list[str] = field(default_factory=list)  # The serving version's own warnings.
    warnings: list[str] = field(default_factory=list)  # Those, and the folder's.
    # The files of the last attempt to load.
    tried: Stamps | None = None
    # The patterns of the files that never settle.
    unsettled: Set[str] = frozenset()
    discarded_loads: int = 0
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
        # For each folder, in how many scans in a row each pattern of files has changed.
        self._changing: dict[str, dict[str, int]] = {}
        self._misplaced: set[str] = set()

    async def load_all(self) -> None:
        try:
            found = self._scan()
        except OSError as error:
            raise InvalidArgumentError(f"--pipelines {self._root}: {error.strerror}") from None
        if (self._root / FILE_NAME).exists():
            raise InvalidArgumentError(
                f"--pipelines {self._root} is itself a pipeline; name the folder that holds it"
            )
        for name, stamps in sorted(found.items()):
            await self._load(name, stamps, _STARTUP_WAIT_SECONDS)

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
                now = await asyncio.wrap_future(_scanner.submit(state.folder.scan))
                if _has_tried(state, now) and name in self.states and name not in self._loads:
                    await self._load(name, now, _RELOAD_WAIT_SECONDS)

    async def watch(self, interval: float) -> NoReturn:
        """Applies a change once two scans in a row agree, because a copy may be under way."""
        before: Mapping[str, Stamps | None]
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
        self, found: Mapping[str, Stamps], before: Mapping[str, Stamps | None]
    ) -> None:
        self._changing = {name: self._changing.get(name, {}) for name in found}
        for name in sorted({*found, *self.states}):
            now, earlier = found.get(name), before.get(name)
            if now is None or earlier is None:
                if now is None and earlier is None:
                    self._remove(name)
            elif self._has_settled(name, earlier, now) and not _has_tried(self._state(name), now):
                await self._load(name, now, _RELOAD_WAIT_SECONDS)
            if name in self.states:
                self._show_warnings(self.states[name])

    def _has_settled(self, name: str, earlier: Stamps, now: Stamps) -> bool:
        folder, counts = self._folder(name), self._changing.get(name, {})
        changed = map(pattern, folder.changes(earlier, now))
        counts = self._changing[name] = {each: counts.get(each, 0) + 1 for each in changed}
        unsettled = {each for each, scans in counts.items() if scans >= _MOST_UNSETTLED_SCANS}
        if unsettled or name in self.states:
            self._state(name).unsettled = unsettled
        return not folder.changes(earlier, now, unsettled)

    def _scan(self) -> dict[str, Stamps]:
        """Returns the stamps of each pipeline's folder.

        A known folder is listed even without its pipeline.toml, since that file may be in the
        middle of being replaced.
        """
        found, misplaced = {}, set()
        for path in self._root.iterdir():
            if path.name.startswith(".") or not path.name.isprintable():
                continue
            if os.path.exists(path if path.name in self.states else path / FILE_NAME):  # noqa: PTH110
                found[path.name] = self._folder(path.name).scan()
            else:
                misplaced |= {f"{path.name}/{name}" for name in nested_pipelines(path)}
        for name in sorted(misplaced - self._misplaced):
            log.warning("pipeline lies a folder too deep to be served", extra=fields(folder=name))
        self._misplaced = misplaced
        return found

    def _folder(self, name: str) -> PipelineFolder:
        state = self.states.get(name)
        return state.folder if state else PipelineFolder(self._root / name)

    def _state(self, name: str) -> PipelineState:
        return self.states.setdefault(name, PipelineState(name, self._folder(name)))

    async def _load(self, name: str, stamps: Stamps, wait_seconds: float) -> None:
        state = self._state(name)
        state.tried = stamps
        self._abandon_load(name)
        load = self._loads[name] = asyncio.create_task(self._install(state))
        await asyncio.wait([load], timeout=wait_seconds)
        if self._loads.get(name) is load:
            state.error = f"{name}: still loading after {wait_seconds:g} s"
            log.warning("pipeline is slow to load", extra=fields(pipeline=name))
            if state.loaded_at is None:
                self._catalog.mark_broken(name)

    def _abandon_load(self, name: str) -> None:
        """Discards the result of a load in progress. Its thread runs on until it needs memory."""
        if load := self._loads.pop(name, None):
            load.cancel()

    async def _install(self, state: PipelineState) -> None:
        name, resources = state.name, self._resources
        # Each load gets its own thread, because loads that hang would use up a shared pool.
        thread, abandoned = ThreadPoolExecutor(1), threading.Event()
        try:
            loaded = await asyncio.wrap_future(
                thread.submit(_load_and_dry_run, replace(state), resources, self._memory, abandoned)
            )
        except Exception as error:  # No thread could be started.
            loaded = error
        finally:
            thread.shutdown(wait=False)
            abandoned.set()
        del self._loads[name]
        if isinstance(loaded, BaseException):
            self._handle_failure(state, loaded)
            self._show_warnings(state)
            # The traceback is in a reference cycle that holds the models. An idle server never runs
            # the collector, so run it now.
            asyncio.get_running_loop().call_soon(gc.collect)
            return
        pipeline, state.tried = loaded
        self._catalog.install(pipeline)
        state.error, state.loaded_at, state.discarded_loads = "", time.time(), 0
        state.version, state.footprint = pipeline.version, pipeline.footprint
        state.sized_for = resources if pipeline.latency else None
        if resources is not self._resources:
            self._resources_changed.set()
        log.info("pipeline loaded", extra=fields(pipeline=name, version=pipeline.version))
        state.findings, state.warnings = pipeline.findings.warnings, []
        self._show_warnings(state)
        if name in BY_ANY_NAME:
            log.warning("pipeline hides the operator of its name", extra=fields(pipeline=name))

    def _handle_failure(self, state: PipelineState, error: BaseException) -> None:
        if isinstance(error, FilesChangedError):
            state.discarded_loads += 1
            # No step writes a file that pipeline.toml names, so such a change comes to an end.
            is_named = any(map(state.folder.is_named, error.names))
            if is_named or state.discarded_loads < _MOST_DISCARDED_LOADS:
                state.tried = None  # The old version serves until the files have settled.
                return
            state.tried = error.stamps
        elif isinstance(error, OverloadedError):
            state.tried = None  # Calls held the memory that it needs, so it is tried again.
        self._record_failure(state, error)

    def _show_warnings(self, state: PipelineState) -> None:
        """Updates them for Status, and logs those that are new."""
        texts = [*state.findings, *state.folder.warnings]
        if state.unsettled:
            texts.append(
                f"its folder never settles: {listed(state.unsettled)} changed in every scan; "
                "a reload waits for such a file only if the pipeline is known to read it"
            )
        warnings = list(map(self._for_clients, texts))
        for warning in warnings:
            if warning not in state.warnings:
                facts = fields(pipeline=state.name, warning=warning)
                log.warning("pipeline has a warning", extra=facts)
        state.warnings = warnings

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


def _has_tried(state: PipelineState, now: Stamps) -> bool:
    return state.tried is not None and not state.folder.changes(state.tried, now, state.unsettled)


def _load_and_dry_run(
    state: PipelineState, resources: Resources, memory: WorkingMemory, abandoned: threading.Event
) -> tuple[Pipeline, Stamps] | BaseException:
    """Returns the pipeline and the stamps of its files, or the error that it failed with.

    The error is not raised, because a future treats some errors specially, such as StopIteration.
    """

    def load() -> Pipeline:
        with closing(LoadGrant(memory, abandoned)) as reservation:
            return load_and_prove(state.folder.path, resources, reservation)

    with suppress(OSError):  # A model's threads inherit the name, which `top -H` shows.
        Path("/proc/thread-self/comm").write_text("lodserve-model")
    try:
        if state.loaded_at is None or state.tried is None:
            return state.folder.load_first(load, state.unsettled)
        return state.folder.load(load, state.tried, state.unsettled), state.tried
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        traceback.clear_frames(error.__traceback__)  # They hold the models.
        return error
