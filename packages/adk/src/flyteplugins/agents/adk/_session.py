"""The session of a recorded run. Each event is stored as it happens, unless an earlier attempt has stored it."""

import asyncio
import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

from google.adk.events import Event, EventActions
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from flyteplugins.agents.core import fingerprint
from flyteplugins.agents.core.adapter import Json, Run

from . import _codec, _sdk
from ._outside import OutsideChanges, differs
from ._snapshot import SessionStore, Start


class RecordedSession(BaseSessionService):
    """The session service that the runner gets.

    ADK works on `session`, to which each attempt adds all the run's events again. ADK makes up their ids and times, so
    those are recorded before an event is stored. A later attempt takes them over, and so finds what is stored already.

    Attributes:
        stored: The session as the user's service has it.
        should_store: Whether an event belongs in the user's session.
        on_event: Is told of each event before it is added.
    """

    def __init__(self, store: SessionStore, run: Run, start: Start, *, fixes_ids: bool, rereads: bool) -> None:
        """With `fixes_ids`, events keep their ids and times. With `rereads`, others may write to the session too."""
        self.session, self.stored = start.session, start.stored
        self.invocation_id = start.invocation_id
        self.is_from_earlier_release = start.is_from_earlier_release
        self.should_store: Callable[[Event], bool] = lambda _: True
        self.on_event: Callable[[Event], None] = lambda _: None
        self._store, self._run, self._fixes_ids, self._rereads = store, run, fixes_ids, rereads
        self._earlier = {event.id for event in self.session.events}
        self._committed_state = dict(self.session.state)
        self._found = {event.id: event for event in self.stored.events}
        self._occurrences = Counter[str]()
        self._key_of_call: dict[str | None, str] = {}
        self._state_to_save: set[str] = set()
        self._outside = OutsideChanges(run, start)
        self._lock = asyncio.Lock()

    @property
    def added(self) -> list[Event]:
        return [event for event in self.session.events if event.id not in self._earlier]

    async def append_event(self, session: Session, event: Event) -> Event:
        if session is not self.session and not self._is_ours(session.app_name, session.user_id, session.id):
            return await self._store.service.append_event(session, event)
        if event.partial:
            return event
        if session is not self.session:
            return await super().append_event(session, await self.append_event(self.session, event))
        self.on_event(event)
        async with self._lock:
            is_kept = self.should_store(event)
            if is_kept and self._fixes_ids:
                await self._identify(event)
            event = await super().append_event(session, event)
            # The state shares these values, and a later tool that edits one in place must not rewrite this event.
            event.actions.state_delta = copy.deepcopy(event.actions.state_delta)
            self._committed_state |= event.actions.state_delta
            if is_kept:
                await self._save(event)
        return event

    def save_again(self, key: str) -> None:
        """Say that the stored events may give a state key another value than the run goes on with."""
        self._state_to_save.add(key)

    async def finish(self, author: str) -> None:
        """Store the state that no later event has been able to carry."""
        if not self._store.private and (delta := self._unsaved_state()):
            actions = EventActions(state_delta=delta)
            await self.append_event(
                self.session, Event(invocation_id=self.invocation_id, author=author, actions=actions)
            )
        await self.flush()

    async def _identify(self, event: Event) -> None:
        """Give an event, and its calls, the ids that they had in the first attempt that came this far."""
        calls, key = event.get_function_calls(), self._key(event)

        async def read() -> Json:
            return [await self._id_from_earlier_release() or event.id, event.timestamp, *(call.id for call in calls)]

        event.id, event.timestamp, *call_ids = await self._run.once(f"event-{key}", read)
        for call, call_id in zip(calls, call_ids, strict=True):
            if call.id in (waiting := event.long_running_tool_ids or ()):
                event.long_running_tool_ids = {call_id if one == call.id else one for one in waiting}
            call.id, self._key_of_call[call_id] = call_id, key

    def _key(self, event: Event) -> str:
        """Name an event by where it comes from and what kind it is, which the order of parallel work cannot change.

        Only a model's content counts, since that is recorded, and is different only if the turn has been redone.
        """
        calls, is_models = event.get_function_calls(), bool(event.usage_metadata or event.finish_reason)
        kind = {
            "source": [event.author, event.branch, event.node_info.path, event.isolation_scope],
            "has": [bool(event.content), event.output is not None, bool(event.actions.compaction), event.error_code],
            "calls": [[call.name, call.id if is_models else None] for call in calls],
            "results": [
                [result.name, self._key_of_call.get(result.id), "error" in (result.response or {})]
                for result in event.get_function_responses()
            ],
            "text": is_models and _codec.text(event.content),
        }
        self._occurrences[key := fingerprint(kind)[:12]] += 1
        return f"{key}-{self._occurrences[key]}"

    async def _id_from_earlier_release(self) -> str | None:
        """An earlier release stored a run's events at its end, in order, and recorded none of their ids."""
        if not self.is_from_earlier_release:
            return None

        async def read() -> Json:
            return [event.id for event in self.stored.events if event.invocation_id == self.invocation_id]

        ids: list[str] = await self._run.once("events-stored-at-end", read)
        return ids[index] if (index := self._occurrences.total() - 1) < len(ids) else None

    async def _save(self, event: Event) -> None:
        delta = event.actions.state_delta
        if found := self._found.get(event.id):
            # A callback, or a node that had not finished, has run again and may have set other values this time.
            self._state_to_save.update(key for key in delta if differs(key, delta, found.actions.state_delta))
            if not self._run.forked:
                changes = await self._outside.after(event)
                self.session.state |= changes
                self._committed_state |= changes
        elif not self._run.forked:
            await self._outside.record()
            actions = event.actions.model_copy(update={"state_delta": self._unsaved_state() | delta})
            self._state_to_save.clear()
            await self._append(event.model_copy(update={"actions": actions}))

    def _unsaved_state(self) -> dict[str, Any]:
        state = self.session.state
        return {key: state[key] for key in sorted(self._state_to_save) if differs(key, state, self.stored.state)}

    async def _append(self, event: Event) -> None:
        try:
            await self._store.service.append_event(self.stored, event)
        except _sdk.StaleSessionError:
            if not self._rereads:
                raise
            self.stored = await self._store.read()
            await self._store.service.append_event(self.stored, event)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        """Give a tool or a callback what a service would have at this point of the run, without pending state."""
        if not self._is_ours(app_name, user_id, session_id):
            service = self._store.service
            return await service.get_session(app_name=app_name, user_id=user_id, session_id=session_id, config=config)
        events = self.session.events
        if config and config.num_recent_events is not None:
            events = events[max(len(events) - config.num_recent_events, 0) :]
        events = [event for event in events if event.timestamp >= ((config and config.after_timestamp) or 0)]
        return self.session.model_copy(update={"events": events, "state": dict(self._committed_state)})

    def _is_ours(self, app_name: str, user_id: str, session_id: str) -> bool:
        return (app_name, user_id, session_id) == (self._store.app_name, self._store.user_id, self._store.session_id)

    # These delegate to the real service, for tools and callbacks that use other sessions.

    async def create_session(self, **keywords: Any) -> Session:
        return await self._store.service.create_session(**keywords)

    async def list_sessions(self, **keywords: Any) -> ListSessionsResponse:
        return await self._store.service.list_sessions(**keywords)

    async def delete_session(self, **keywords: Any) -> None:
        await self._store.service.delete_session(**keywords)

    async def get_user_state(self, **keywords: Any) -> dict[str, Any]:
        return await self._store.service.get_user_state(**keywords)

    async def flush(self) -> None:
        await self._store.service.flush()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._store.service, name)
