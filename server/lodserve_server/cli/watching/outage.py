"""The pauses between tries to reconnect, and what the user is told meanwhile."""

import click

from lodserve_server.cli.terminal import escaped

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0


def note(text: str) -> None:
    """Standard output holds only the frames' lines, so all else goes to standard error."""
    click.echo(escaped(text), err=True)


class Outage:
    """Reports each break in the connection to `peer` once, and its end."""

    def __init__(self, peer: str) -> None:
        self._peer = peer
        self._pause = 0.0

    def next_pause(self, cause: str) -> float:
        """Returns the seconds to wait before the next try. Each pause doubles the one before."""
        if not self._pause:
            note(f"Lost {self._peer}: {cause}. Reconnecting.")
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        return self._pause

    def end(self) -> None:
        if self._pause:
            note(f"Reconnected to {self._peer}.")
        self._pause = 0.0
