"""Keeps the catalog in step with the pipelines folder."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_proto.errors import InvalidArgumentError, LodserveError
from lodserve_server.catalog import Catalog
from lodserve_server.logs import fields
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import FILE_NAME, load_pipeline
from lodserve_server.pipelines.scheduler import Scheduler
from lodserve_server.pipelines.scope import Resources

log = logging.getLogger(__name__)

_LONGEST_ERROR = 2000
_MOST_FILES = 1000
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/'"]+/)+""")

_Fingerprint = frozenset[tuple[str, int, int, int]]


@dataclass
class PipelineState:
    name: str
    loaded_at: float | None = None  # Unix time; None while no version serves.
    error: str = ""  # Why the folder as it now stands does not serve.
    tried: _Fingerprint | None = None


class Watcher:
    """Polls, because change notifications miss network and container volumes."""

    def __init__(
        self, root: Path, resources: Resources, catalog: Catalog, scheduler: Scheduler
    ) -> None:
        self.states: dict[str, PipelineState] = {}
        self._root = root.absolute()
        self._resources = resources
        self._catalog = catalog
        self._scheduler = scheduler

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
            await self._load(name, fingerprint)

    async def watch(self, interval: float) -> NoReturn:
        """Acts on a change once two scans in a row agree, as a copy may be under way."""
        before: Mapping[str, _Fingerprint | None]
        before = {name: state.tried for name, state in self.states.items()}
        while True:
            await asyncio.sleep(interval)
            try:
                found = await asyncio.to_thread(self._scan)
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
                await self._load(name, found[name])

    def _scan(self) -> dict[str, _Fingerprint]:
        """A known folder counts even without its pipeline.toml, which may be about to return."""
        return {
            folder.name: _fingerprint(folder)
            for folder in self._root.iterdir()
            if not folder.name.startswith(".")
            and folder.name.isprintable()
            and os.path.exists(folder if folder.name in self.states else folder / FILE_NAME)  # noqa: PTH110
        }

    async def _load(self, name: str, fingerprint: _Fingerprint) -> None:
        state = self.states.setdefault(name, PipelineState(name))
        folder = self._root / name
        try:
            pipeline = await asyncio.to_thread(load_pipeline, folder, self._resources)
            await self._scheduler.run_within_budget(pipeline, lambda: dry_run(pipeline))
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # A Rust library's panic is no Exception.
            state.tried = fingerprint
            self._report(state, error)
            return
        if await asyncio.to_thread(_fingerprint, folder) != fingerprint and state.loaded_at:
            return  # It changed while we read it. The next scans will tell.
        self._catalog.install(pipeline)
        state.tried, state.error, state.loaded_at = fingerprint, "", time.time()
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
        del self.states[name]
        self._catalog.remove(name)
        log.info("pipeline removed", extra=fields(pipeline=name))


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
