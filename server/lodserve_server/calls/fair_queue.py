"""A queue that takes turns among connections, and among each connection's flows.

This is start-time fair queuing, on two levels. Each connection and each flow has an account of the
worker time that it has used, and the lowest account goes next. Little unused time is saved up:
an account that joins the queue is first raised to the level's clock, which follows those served.
"""

from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Generic, TypeAlias, TypeVar

_Item = TypeVar("_Item", bound=Hashable)

# Corrects the charge for an item, given the seconds that it really took.
Settle: TypeAlias = Callable[[float], None]

# Idle accounts are kept, so that a caller cannot shed its debt by pausing, but only so many.
_MOST_IDLE_ACCOUNTS = 256
# An account that could not be served for a while is owed at most this many items afterwards.
_MOST_ITEMS_OWED = 2

_by_use = attrgetter("used")


class _Account:
    def __init__(self) -> None:
        self.used = 0.0
        self.is_new = True
        self.length = 0
        self.seconds = 0.0  # The expected cost of the items that wait.


_Member = TypeVar("_Member", bound=_Account)


class _Level(_Account, Generic[_Member]):
    """The accounts that take turns with each other."""

    def __init__(self, new_member: Callable[[], _Member]) -> None:
        super().__init__()
        self.members: dict[Hashable, _Member] = {}
        self.waiting: list[_Member] = []
        self._new_member = new_member
        self._clock = 0.0

    def add(self, key: Hashable, cost: float) -> _Member:
        member = self.members.get(key)
        if member is None:
            if len(self.members) >= len(self.waiting) + _MOST_IDLE_ACCOUNTS:
                self.members = {key: each for key, each in self.members.items() if each.length}
            member = self.members[key] = self._new_member()
        if not member.length:
            # One item of credit lets a caller below its share go first, even straight after a turn.
            credit = 0.0 if member.is_new else cost
            member.used, member.seconds = max(member.used, self._clock - credit), 0.0
            self.waiting.append(member)
        member.length += 1
        member.seconds += cost
        return member

    def remove(self, member: _Member, cost: float) -> None:
        member.length -= 1
        member.seconds -= cost
        if not member.length:
            self.waiting.remove(member)

    def charge(self, member: _Member, cost: float) -> None:
        """For a member whose item is about to be served."""
        if member.used > self._clock:
            self._clock = member.used
        else:
            member.used = max(member.used, self._clock - _MOST_ITEMS_OWED * cost)
        if member.is_new:
            # New members start at the clock, so an endless supply of them would never let it move.
            self._clock += cost / (len(self.waiting) + 1)
            member.is_new = False
        member.used += cost

    def correct(self, member: _Member, seconds: float) -> None:
        """A refund stops at the clock, or those who join at the clock would have to wait it out."""
        member.used = max(member.used + seconds, min(member.used, self._clock))

    def seconds_ahead(self, key: Hashable, own_seconds: float) -> float:
        """The work that is served until this member has had `own_seconds`, those included."""
        member = self.members.get(key)
        start = member.used if member else 0.0
        turn = (start if member and member.length else max(start, self._clock)) + own_seconds
        return own_seconds + sum(
            min(other.seconds, turn - max(other.used, self._clock) + other.seconds / other.length)
            for other in self.waiting
            if other is not member and other.used <= turn
        )


class _Flow(_Account, Generic[_Item]):
    def __init__(self) -> None:
        super().__init__()
        self.items: dict[_Item, None] = {}  # In order of arrival.


class FairQueue(Generic[_Item]):
    def __init__(self) -> None:
        self._connections = _Level[_Level[_Flow[_Item]]](lambda: _Level(_Flow))
        # Each item that waits, with its two accounts and its cost.
        self.waiting: dict[_Item, tuple[_Level[_Flow[_Item]], _Flow[_Item], float]] = {}

    def __iter__(self) -> Iterator[_Item]:
        """The item whose turn it is comes first. Start again after taking one."""
        for connection in sorted(self._connections.waiting, key=_by_use):
            for flow in sorted(connection.waiting, key=_by_use):
                yield from flow.items

    def add(
        self, item: _Item, connection: Hashable, flow: Hashable, cost: float, *, first: bool = False
    ) -> None:
        """`cost` is the worker time that the item is expected to take, in seconds."""
        flows = self._connections.add(connection, cost)
        own = flows.add(flow, cost)
        own.items[item] = None
        if first:
            own.items = {item: None} | own.items
        self.waiting[item] = flows, own, cost

    def remove(self, item: _Item) -> None:
        """Takes an item out at no charge."""
        flows, own, cost = self.waiting.pop(item)
        del own.items[item]
        flows.remove(own, cost)
        self._connections.remove(flows, cost)

    def take(self, item: _Item) -> Settle:
        """Takes an item out to serve it. Its accounts are charged the expected cost."""
        flows, own, cost = self.waiting[item]
        self._connections.charge(flows, cost)
        flows.charge(own, cost)
        self.remove(item)

        def settle(seconds: float) -> None:
            self._connections.correct(flows, seconds - cost)
            flows.correct(own, seconds - cost)

        return settle

    def forgive(self) -> None:
        """Clears the accounts of an empty queue: time that nobody else wanted is no debt."""
        self._connections.members.clear()

    def seconds_ahead(self, connection: Hashable, flow: Hashable) -> float:
        """The work that would be served before a new item of this flow, if no other came."""
        seconds = 0.0
        if flows := self._connections.members.get(connection):
            own = flows.members.get(flow)
            seconds = flows.seconds_ahead(flow, own.seconds if own and own.length else 0.0)
        return self._connections.seconds_ahead(connection, seconds)
