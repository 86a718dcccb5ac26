"""Whose state a call uses, and how many states there may be."""

import asyncio
import math
import threading
from collections import Counter
from time import monotonic
from typing import NamedTuple, NoReturn

from lodserve_proto.errors import OverloadedError
from lodserve_proto.sessions import checked_session
from lodserve_server.calls.turns import State, Turn
from lodserve_server.context import CallContext, Session
from lodserve_server.settings import Settings

# A session that had a frame this recently is never ended to make room for another.
_LIVE_SECONDS = 10.0
_SHARE_OF_ONE_CALLER = 3 / 4
_SWEEP_SECONDS = 1.0


class _Key(NamedTuple):
    target: str
    name: str
    credentials: bytes


class Usage(NamedTuple):
    sessions: int
    streams: int
    nbytes: int


class Sessions:
    """The states of named sessions, and of streams that name none. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self.ended = {"expired": 0, "evicted": 0}
        self._settings = settings
        self._lock = threading.Lock()
        self._named: dict[_Key, State] = {}
        self._of_streams: dict[int, dict[str, State]] = {}

    def take_turn(
        self, target: str, version: str, call: CallContext, session: Session | None
    ) -> Turn | None:
        """Returns None for a call that has neither a session nor a stream."""
        with self._lock:
            if session:
                key = _Key(target, checked_session(session.name), call.credentials)
                state = self._state_of(key, call.caller, starts=session.starts)
            elif call.stream:
                states = self._of_streams.setdefault(call.stream, {})
                state = states[target] = states.get(target) or self._new_state(call.caller)
            else:
                return None
            ends = bool(session and session.ends)
            return state.take_turn(version, call.repeat_id, call.skipped, ends=ends)

    def end_stream(self, stream: int) -> None:
        with self._lock:
            self._of_streams.pop(stream, None)

    def usage(self) -> Usage:
        with self._lock:
            self._sweep()
            of_streams = [each for states in self._of_streams.values() for each in states.values()]
            nbytes = sum(each.nbytes for each in (*self._named.values(), *of_streams))
            return Usage(len(self._named), len(of_streams), nbytes)

    async def keep_tidy(self) -> NoReturn:
        """Frees the memory of ended sessions even if no call comes."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with self._lock:
                self._sweep()

    def _new_state(self, caller: str) -> State:
        return State(caller, self._settings.max_state_size)

    def _state_of(self, key: _Key, caller: str, *, starts: bool) -> State:
        state = self._named.get(key)
        if state is None or state.has_ended or self._has_expired(state):
            self._sweep()
            state = None
        if key not in self._named:
            self._make_room(caller)
        if state is None or starts:
            state = self._named[key] = self._new_state(caller)
        return state

    def _has_expired(self, state: State) -> bool:
        timeout = self._settings.session_timeout
        return not state.is_in_use and 0 < timeout < monotonic() - state.used

    def _sweep(self) -> None:
        for key, state in list(self._named.items()):
            has_expired = self._has_expired(state)
            if has_expired or (not state.is_in_use and (state.has_ended or state.is_empty)):
                del self._named[key]
                self.ended["expired"] += has_expired

    def _make_room(self, caller: str) -> None:
        """Ends an idle session of a caller that has at least as many as this one, or refuses."""
        most = self._settings.max_sessions
        held = Counter(state.caller for state in self._named.values())
        has_its_share = held[caller] >= math.ceil(most * _SHARE_OF_ONE_CALLER)
        if len(self._named) < most and not has_its_share:
            return
        live_since = monotonic() - _LIVE_SECONDS
        idle = {
            # A session of a single frame has the least to lose.
            key: (-held[state.caller], state.frames > 1, state.used)
            for key, state in self._named.items()
            if not state.is_in_use
            and state.used < live_since
            and held[state.caller] >= held[caller]
        }
        if not idle:
            whose = "this caller has its share of" if has_its_share else "it has no more"
            raise OverloadedError(f"the server is busy: {whose} sessions (--max-sessions {most})")
        del self._named[min(idle, key=idle.__getitem__)]
        self.ended["evicted"] += 1
