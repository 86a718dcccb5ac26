"""The order of service, in simulated time."""

import heapq
import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from lodserve_server.calls.fair_queue import FairQueue


class Caller(NamedTuple):
    connection: object  # None for a new connection with each call.
    flow: object = 0
    in_flight: int = 32
    seconds: float = 1.0


def shares(callers, workers=2, calls=4000):
    """Each caller's share of the workers' time. The queue expects every call to take 1 s."""
    queue, running, used = FairQueue(), [], Counter()
    numbers, jitter, now = itertools.count(), random.Random(0), 0

    def send(index):
        number, caller = next(numbers), callers[index]
        queue.add((number, index), caller.connection or number, caller.flow, 1.0)

    for index, caller in enumerate(callers):
        for _ in range(caller.in_flight):
            send(index)
    answered = None
    for _ in range(calls):
        while len(running) < workers and queue.waiting:
            item = next(iter(queue))
            seconds = callers[item[1]].seconds * jitter.uniform(0.9, 1.1)
            heapq.heappush(running, (now + seconds, item, seconds, queue.take(item)))
        if answered is not None:  # A caller hears of its answer after the worker is taken again.
            send(answered)
        now, (_, answered), seconds, settle = heapq.heappop(running)
        settle(seconds)
        used[answered] += seconds
    return [used[index] / used.total() for index in range(len(callers))]


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        ([Caller("a"), Caller("b", in_flight=4)], [1 / 2] * 2),
        ([Caller("a"), Caller("b", seconds=10), Caller("c", seconds=0.5)], [1 / 3] * 3),
        ([Caller("a"), Caller("b", 1), Caller("b", 2), Caller("b", 3)], [1 / 2, *[1 / 6] * 3]),
        ([Caller("a"), *(Caller(name, in_flight=1) for name in "bcde")], [1 / 5] * 5),
    ],
    ids=["calls in flight", "cost", "streams", "one at a time"],
)
def test_connections_get_equal_time_and_their_flows_share_it(callers, expected):
    assert shares(callers) == pytest.approx(expected, rel=0.05)


def test_endless_new_connections_starve_no_one():
    assert shares([Caller("a"), Caller(None, in_flight=9)])[0] == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize("camera", [("camera", 0), ("bulk", 2)])
def test_an_occasional_caller_always_goes_next(camera):
    queue = FairQueue()
    for number in range(1000):
        queue.add(number, "bulk", 1, 1.0)
    for _ in range(100):
        for _ in range(3):
            queue.take(next(iter(queue)))
        assert queue.seconds_ahead(*camera) == 0
        queue.add("frame", *camera, 1.0)
        assert next(iter(queue)) == "frame"
        queue.take("frame")


def test_only_the_work_that_goes_first_is_counted():
    queue = FairQueue()
    for number in range(100):
        queue.add(("bulk", number), "bulk", 0, 1.0)
    queue.take(("bulk", 0))
    for number in range(5):
        queue.add(("own", number), "own", 0, 1.0)
    assert queue.seconds_ahead("bulk", 0) == 99 + 5
    expected = queue.seconds_ahead("own", 0)
    queue.add("last", "own", 0, 1.0)
    served = 0
    while (item := next(iter(queue))) != "last":
        queue.take(item)
        served += 1
    assert served == 10
    assert served <= expected < served + 1


def test_idle_accounts_do_not_pile_up():
    queue = FairQueue()
    for number in range(5000):
        queue.add(number, number, 0, 1.0)
        queue.take(number)
    assert len(queue._connections.members) < 300


def test_a_refund_puts_no_one_behind_a_flow_that_was_overcharged():
    queue = FairQueue()
    for number in range(10):
        queue.add(number, "bulk", 0, 100.0)
    for settle in [queue.take(number) for number in range(3)]:
        settle(1.0)
    queue.add("frame", "camera", 0, 1.0)
    queue.take(3)
    assert next(iter(queue)) == "frame"


def test_a_flow_that_was_blocked_saves_up_little():
    queue = FairQueue()
    for number in range(100):
        queue.add(("blocked", number), "blocked", 0, 1.0)
        queue.add(("other", number), "other", 0, 1.0)
    for number in range(50):
        queue.take(("other", number))
    assert queue.seconds_ahead("camera", 0) <= 2
    served = []
    for _ in range(20):
        queue.take(item := next(iter(queue)))
        served.append(item[0])
    assert served.count("other") >= 8
