"""How many calls and messages each method has seen."""

from typing import TypeAlias


class RpcCounts:
    """One method's counts. Only the event loop writes them."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.started = 0
        self.received = 0
        self.sent = 0
        self.handled = {"OK": 0}

    def count_end(self, code: str) -> None:
        self.handled[code] = self.handled.get(code, 0) + 1


# The counts of every method, by the names of its service and itself.
MethodCounts: TypeAlias = dict[tuple[str, str], RpcCounts]
