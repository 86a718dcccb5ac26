"""How many requests each route has seen."""

from collections import Counter

# Requests that match no route count under this method and path, so no client's text is a label.
UNKNOWN_ROUTE = "(unknown) (unknown)"


class HttpCounts:
    """Only the event loop writes them. A route's key is its method and its template."""

    def __init__(self) -> None:
        self.started: Counter[str] = Counter()
        self.handled: Counter[tuple[str, int]] = Counter()
        self.connections = 0

    def count_malformed(self, status: int) -> None:
        self.started[UNKNOWN_ROUTE] += 1
        self.handled[UNKNOWN_ROUTE, status] += 1
