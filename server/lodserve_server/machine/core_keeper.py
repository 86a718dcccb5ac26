"""Keeps the pool on the core plan while the cpuset, the quota or the online cores change."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from lodserve_kernels.pool import Pool
from lodserve_server.logs import fields
from lodserve_server.machine.affinity import confined_threads
from lodserve_server.machine.cgroup import quota_files
from lodserve_server.machine.core_plan import CorePlan, format_cpus, plan_cores
from lodserve_server.machine.kernel_files import read_text

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class CoreKeeper:
    """Owns the pool. It polls, as the kernel announces none of these changes to a process."""

    def __init__(self, choice: str, *, pin: bool, root: Path = Path("/")) -> None:
        self._root = root
        self._files: list[Path] = []
        self._last_inputs: object = None
        self._pin_failures: set[tuple[str, int]] = set()
        self.plan = plan_cores(choice, root=root)
        self.changes = 0
        self.pool = Pool(_worker_placements(self.plan), pin=pin)
        # Listeners are called after a new plan, and after workers had to be pinned again.
        self.listeners: list[Callable[[CorePlan], None]] = []
        self._warn_of_pin_failures()

    def close(self) -> None:
        self.pool.close()

    async def keep(self) -> NoReturn:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                self.refresh()
            except Exception:
                log.exception("cannot follow the cores")

    def refresh(self) -> None:
        """Plans again if the plan's inputs have changed, and pins the workers to the plan."""
        with confined_threads() as confined:
            # While the main thread is confined, its affinity is not the process's.
            if os.getpid() in confined or not self._follow(confined):
                return
        self._warn_of_pin_failures()
        for listener in self.listeners:
            listener(self.plan)

    def _follow(self, confined: set[int]) -> bool:
        """Tells whether the plan or a worker's affinity has changed."""
        plan = self.plan
        # Planning reads dozens of files, so an idle server polls only the few that can change.
        if (inputs := self._read_plan_inputs()) != self._last_inputs:
            online = self._root / "sys/devices/system/cpu/online"
            self._files = [self._root / "proc/self/cgroup", online, *quota_files(self._root)]
            inputs = self._read_plan_inputs()
            plan = plan_cores(plan.choice, root=self._root, strict=False)
        # A model may lend its worker all the planned cores for a run. That worker is not astray.
        if plan == self.plan and any(w.thread_id in confined for w in self.pool.workers()):
            return False
        moved = self.pool.replan(_worker_placements(plan))
        self._last_inputs = inputs
        if plan != self.plan:
            self.plan = plan
            self.changes += 1
            cpus = format_cpus(core.cpu for core in plan.cores)
            facts = fields(workers=len(plan.cores), cpus=cpus, reason=plan.reason)
            log.warning("core plan changed", extra=facts)
        elif moved:
            log.info("workers pinned again")
        else:
            return False
        return True

    def _read_plan_inputs(self) -> object:
        return os.sched_getaffinity(0), [read_text(file) for file in self._files]

    def _warn_of_pin_failures(self) -> None:
        failures = {(w.name, w.cpu): w.pin_error for w in self.pool.workers() if w.pin_error}
        for (name, cpu), error in failures.items():
            if (name, cpu) not in self._pin_failures:
                log.warning(
                    "%s cannot be pinned to CPU %d (%s); it serves unpinned", name, cpu, error
                )
        self._pin_failures = set(failures)


def _worker_placements(plan: CorePlan) -> list[tuple[int, int]]:
    return [(core.cpu, core.core_class) for core in plan.cores]
