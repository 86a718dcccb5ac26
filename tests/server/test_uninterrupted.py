import asyncio

import pytest
import uvloop

from lodserve_server.transports.grpc.internals import uninterrupted


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("cancel", ["never", "while waiting", "once it is done"])
def test_the_operation_ends_before_a_cancellation_takes_effect(run, fails, cancel):
    ended = []

    async def operation(future):
        await future  # It returns even if the future fails.
        ended.append(True)
        return future.result()

    async def caller(future):
        return await uninterrupted(operation(future))

    async def main():
        future = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(caller(future))
        await asyncio.sleep(0)
        if cancel == "while waiting":
            task.cancel()
            await asyncio.sleep(0)
            assert not task.done()
        future.set_exception(OSError()) if fails else future.set_result("message")
        if cancel == "once it is done":
            task.cancel()
        return (await asyncio.gather(task, return_exceptions=True))[0]

    outcome = run(main())
    assert ended
    if cancel != "never":
        assert isinstance(outcome, asyncio.CancelledError)
    else:
        assert isinstance(outcome, OSError) if fails else outcome == "message"
