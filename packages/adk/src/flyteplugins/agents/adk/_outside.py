"""Give a resumed run the state that others have set since it was interrupted, such as an `app:` counter."""

import contextlib
from collections.abc import Mapping
from typing import Any

from google.adk.events import Event
from google.adk.sessions import State

from flyteplugins.agents.core.adapter import Json, Outcome, Run

from . import _codec
from ._notes import read_note
from ._snapshot import Start, storable_state


class OutsideChanges:
    """Replayed steps see the state as they first did. The changes come in after the last event that was stored."""

    def __init__(self, run: Run, start: Start) -> None:
        self._run, self._stored, self._invocation_id = run, start.stored, start.invocation_id
        self._earlier, self._state = {event.id for event in start.session.events}, dict(start.session.state)
        self._last_stored: str | None = None
        self._changes: dict[str, Any] = {}
        self._is_due = False

    async def after(self, event: Event) -> dict[str, Any]:
        """Return the changes that come after an event which an earlier attempt has stored."""
        if self._last_stored is None:
            self._last_stored, self._changes = self._find({event.invocation_id, self._invocation_id})
        with contextlib.suppress(LookupError):
            recorded = await read_note(self._run, f"state-after-{event.id}")
            return {key: _codec.untagged(value) for key, value in recorded.items()}
        if event.id != self._last_stored or not self._changes:
            return {}
        self._is_due = True
        return {key: _codec.untagged(value) for key, value in self._changes.items()}

    async def record(self) -> None:
        """Call this before a new event is stored, since a later attempt must take the changes at the same point."""

        async def read() -> Json:
            return self._changes

        if self._is_due:
            self._is_due = False
            await self._run.once(f"state-after-{self._last_stored}", read)

    def _find(self, invocations: set[str]) -> tuple[str, dict[str, Json]]:
        """Return the id of the last event that these invocations have stored, and what others have changed."""
        stored = self._stored
        ends = (number for number, event in enumerate(stored.events, 1) if event.id in self._earlier)
        since = stored.events[max(ends, default=0) :]
        own = [event for event in since if event.invocation_id in invocations]
        expected = self._state | {key: one for event in own for key, one in event.actions.state_delta.items()}
        others = {key for event in since if event.invocation_id not in invocations for key in event.actions.state_delta}
        changed = {
            key: value
            for key, value in stored.state.items()
            if (key in others or key.startswith((State.APP_PREFIX, State.USER_PREFIX)))
            and differs(key, stored.state, expected)
        }
        return own[-1].id if own else "", storable_state(changed)


def differs(key: str, ours: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Compare as JSON, since a database gives back nothing else."""
    return key not in stored or Outcome.unrecorded(ours[key]).value != Outcome.unrecorded(stored[key]).value
