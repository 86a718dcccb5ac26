import asyncio
import os
from contextlib import closing

import pytest

from lodserve_server.machine.affinity import confined_to
from lodserve_server.machine.core_keeper import CoreKeeper

CPUS = sorted(os.sched_getaffinity(0))


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")
def test_the_core_keeper_leaves_a_confined_thread_alone():
    asyncio.run(confine_and_refresh())


async def confine_and_refresh():
    with closing(CoreKeeper("all", pin=True)) as keeper:
        changes = []
        keeper.listeners.append(changes.append)
        worker = keeper.pool.workers()[0].thread_id
        for cpus, thread in ((CPUS, worker), (CPUS[:1], os.getpid())):
            with confined_to(cpus, thread):
                keeper.refresh()
                assert os.sched_getaffinity(thread) == set(cpus)
        assert not changes
        os.sched_setaffinity(worker, CPUS)
        keeper.refresh()
        assert (len(changes), os.sched_getaffinity(worker)) == (1, {CPUS[0]})
