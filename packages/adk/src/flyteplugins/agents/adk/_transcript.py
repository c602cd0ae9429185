"""What a step adds to its session besides its result: events, state and artifacts. A replay adds them again."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.auth import AuthCredential
from google.adk.events import Event
from google.adk.sessions import Session

from flyteplugins.agents.core.adapter import Json, Outcome

from . import _artifacts, _codec, _sdk
from ._scope import Shared

SIGN_IN = "adk_request_credential"

# The ways in which an event reaches the session.
_YIELDED, _QUEUED, _APPENDED = "yielded", "queued", "appended"

_open: ContextVar[tuple["Transcript", ...]] = ContextVar("flyteplugins.agents.adk.transcripts", default=())


class Transcript:
    """Collects what one step does, in whichever task it does it.

    Attributes:
        problem: What the step has made that cannot be stored, if anything.
        asks_for_sign_in: Such a request holds the client's secret, so the step must not be recorded.
        holds: Whether one of the step's events is to be kept back until `release`.
    """

    def __init__(self, session: Session, shared: Shared, *, watch_state: bool) -> None:
        self.session = session
        self.problem: str | None = None
        self.asks_for_sign_in = False
        self.holds: Callable[[Event], bool] = lambda _: False
        self._shared = shared
        self._events: list[Json] = []
        self._held: list[Event] = []
        self._artifacts: list[_artifacts.Saved] = []
        self._state_before = {key: _contents(value) for key, value in session.state.items()} if watch_state else None
        self._events_before = {event.id for event in session.events} if watch_state else set()

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        token = _open.set((*_open.get(), self))
        try:
            with _artifacts.collecting(self._artifacts):
                yield
        finally:
            _open.reset(token)

    def add(self, event: Event, way: str = _YIELDED) -> None:
        """Copy an event now, since ADK changes it on its way to the session."""
        if any(call.name == SIGN_IN for call in event.get_function_calls()) or event.actions.requested_auth_configs:
            self.asks_for_sign_in = True
        elif not event.partial:
            self._events.append([way, self.storable(f"an event of {event.author!r}", lambda: _dump(event))])

    def hold(self, event: Event) -> bool:
        if is_held := self.holds(event):
            self.add(event, _QUEUED)
            self._held.append(event)
        return is_held

    async def release(self, invocation: InvocationContext) -> None:
        while self._held:
            await _sdk.send_event(invocation, self._held.pop(0))

    def storable(self, what: str, dump: Callable[[], Json]) -> Json:
        try:
            return dump()
        except Exception as error:  # noqa: BLE001 - reading the user's value may raise anything
            kind = f" (a `{error}`)" if isinstance(error, TypeError) and str(error).isidentifier() else ""
            self.problem = self.problem or f"{what}{kind}"
            return None

    def value(self, what: str, value: object) -> Json:
        return self.storable(what, lambda: _codec.tagged(value, what))

    def capture(self) -> dict[str, Json]:
        state = {key: self.value(f"the state key {key!r}", value) for key, value in self._direct_writes()}
        artifacts = self.storable("an artifact", lambda: _artifacts.dump(self._artifacts))
        parts = {"events": self._events, "state": state, "artifacts": artifacts}
        return {name: part for name, part in parts.items() if part}

    def _direct_writes(self) -> Iterator[tuple[str, object]]:
        """The changes to `session.state` that no event carries. Those of other agents and tools all reach an event."""
        if (before := self._state_before) is None:
            return
        deltas = [event.actions.state_delta for event in self.session.events if event.id not in self._events_before]
        carried = {key: value for delta in deltas for key, value in delta.items()}
        pending = [_sdk.pending_state(context) for context in self._shared.contexts]
        for key, value in self.session.state.items():
            now = _contents(value)
            if (key in before and before[key] == now) or (key in carried and _contents(carried[key]) == now):
                continue
            if not isinstance(value, AuthCredential) and not any(key in one and one[key] is value for one in pending):
                yield key, value


async def replay(
    record: Json, invocation: InvocationContext, on_yielded: Callable[[Event], Awaitable[object]] | None = None
) -> None:
    """Do again to the session what a finished step did to it."""
    await _artifacts.restore(record.get("artifacts", ()), invocation)
    for way, stored in record.get("events", ()):
        if way == _APPENDED:
            await invocation.session_service.append_event(invocation.session, _load(stored))
        elif way == _QUEUED:
            await _sdk.send_event(tap(invocation.model_copy()), _load(stored))
        elif on_yielded:
            await on_yielded(_load(stored))
    invocation.session.state.update({key: _codec.untagged(value) for key, value in record.get("state", {}).items()})


def note_appended(session: Session, event: Event) -> None:
    """Note an event that the running steps add through the session service, as a compaction does."""
    for transcript in _open_for(session):
        transcript.add(event, _APPENDED)


def tap(invocation: InvocationContext) -> InvocationContext:
    """Have the running steps see the events of a node's own invocation, and of those that are copied from it."""
    if (queue := _sdk.event_queue(invocation)) is not None and not isinstance(queue, _Tap):
        _sdk.set_event_queue(invocation, _Tap(queue, invocation.session))
    return invocation


class _Tap:
    def __init__(self, queue: asyncio.Queue[Any], session: Session) -> None:
        self._queue, self._session = queue, session

    async def put(self, item: tuple[object, asyncio.Event | None]) -> None:
        event, processed = item
        if isinstance(event, Event) and (transcripts := _open_for(self._session)):
            if processed and transcripts[-1].hold(event):
                processed.set()
                return
            for transcript in transcripts:
                transcript.add(event, _QUEUED)
        await self._queue.put(item)


def _open_for(session: Session) -> list[Transcript]:
    """The steps around the current code, without those around an `AgentTool`, which has a session of its own."""
    return [transcript for transcript in _open.get() if transcript.session is session]


def _dump(event: Event) -> Json:
    delta = {key: value for key, value in event.actions.state_delta.items() if not isinstance(value, AuthCredential)}
    actions = event.actions.model_copy(update={"state_delta": {}})
    plain = event.model_copy(update={"output": None, "actions": actions})
    return {
        "event": plain.model_dump(mode="json", exclude_none=True, exclude={"id", "timestamp"}),
        "output": _codec.tagged(event.output, f"the output of {event.author!r}"),
        "state": _codec.tagged(delta),
    }


def _load(stored: Json) -> Event:
    event = _codec.load(Event, stored["event"])
    event.output, event.actions.state_delta = _codec.untagged(stored["output"]), _codec.untagged(stored["state"])
    return event


def _contents(value: object) -> Json:
    return Outcome.unrecorded(value).value
