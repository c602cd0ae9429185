"""The session of a recorded run: read once at its start, and written once when it succeeds."""

import copy
import time
import uuid
from dataclasses import dataclass
from typing import Any

from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from flyteplugins.agents.core import fingerprint
from flyteplugins.agents.core.adapter import Json, Run

from . import _codec


@dataclass(frozen=True, kw_only=True)
class SessionStore:
    """Where a session is kept."""

    service: BaseSessionService
    app_name: str
    user_id: str
    session_id: str
    create: bool

    async def read(self, config: GetSessionConfig | None = None) -> Session:
        app, user, session_id = self.app_name, self.user_id, self.session_id
        session = await self.service.get_session(app_name=app, user_id=user, session_id=session_id, config=config)
        if session is None and not self.create:
            raise SessionNotFoundError(
                f"The session service has no session {session_id!r} for the user {user!r} of the app {app!r}. "
                "Check session_id=, user_id= and app_name=, or pass auto_create_session=True."
            )
        return session or await self.service.create_session(app_name=app, user_id=user, session_id=session_id)


class BufferedSessionService(BaseSessionService):
    """The session service that the runner gets. It buffers the run's events until `commit`."""

    def __init__(self, store: SessionStore, run: Run, session: Session, invocation_id: str) -> None:
        self._store = store
        self._run = run
        self.invocation_id = invocation_id
        self.session = session
        self._stored = len(self.session.events)

    @classmethod
    async def open(cls, store: SessionStore, run: Run, config: GetSessionConfig | None) -> "BufferedSessionService":
        session: Session | None = None

        async def read() -> Json:
            nonlocal session
            session = await store.read(config)
            # A session that was built from the run's memory is the same in every attempt, so it needs no copy.
            return {"invocation": f"e-{uuid.uuid4()}", **({} if run.memory else _to_snapshot(session))}

        snapshot = await run.once("session", read)
        state = session and session.state
        if "session" not in snapshot:
            return cls(store, run, session or await store.read(config), snapshot["invocation"])
        recorded = _codec.load(Session, snapshot["session"])
        recorded.state = await _recorded_state(snapshot, store) if state is None else dict(state)
        return cls(store, run, recorded, snapshot["invocation"])

    @property
    def added(self) -> list[Event]:
        return self.session.events[self._stored :]

    async def commit(self) -> Session:
        """Store the run's events. Their ids are the same in every attempt, so those already stored are left out."""
        if self._run.forked:
            return self.session
        events, now = self.added, time.time()
        for index, event in enumerate(events):
            name = fingerprint({"invocation": self.invocation_id, "revision": self._run.revision, "index": index})
            event.id = str(uuid.UUID(name[:32]))
            # Services sort by time, and this run's events must stay together, after whatever is stored by now.
            event.timestamp = now - (len(events) - index) * 1e-5
        session = await self._store.read()
        stored = {event.id for event in session.events}
        if missing := [event for event in events if event.id not in stored]:
            await self._store.service.append_events(session, missing)
            await self._store.service.flush()
        return session

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        if (app_name, user_id, session_id) == (self._store.app_name, self._store.user_id, self._store.session_id):
            return self.session
        service = self._store.service
        return await service.get_session(app_name=app_name, user_id=user_id, session_id=session_id, config=config)

    async def append_event(self, session: Session, event: Event) -> Event:
        if session is not self.session:
            return await self._store.service.append_event(session, event)
        event = await super().append_event(session, event)
        # The state shares these values, and a later tool that edits one in place must not rewrite this event.
        event.actions.state_delta = copy.deepcopy(event.actions.state_delta)
        return event

    # These delegate to the real service, for tools and callbacks that use other sessions.

    async def create_session(self, **keywords: Any) -> Session:
        return await self._store.service.create_session(**keywords)

    async def list_sessions(self, **keywords: Any) -> ListSessionsResponse:
        return await self._store.service.list_sessions(**keywords)

    async def delete_session(self, **keywords: Any) -> None:
        await self._store.service.delete_session(**keywords)

    async def get_user_state(self, **keywords: Any) -> dict[str, Any]:
        return await self._store.service.get_user_state(**keywords)


def _to_snapshot(session: Session) -> Json:
    """Copy a session, with the types in its state. `live` lists the keys that cannot be stored, such as a client's."""
    state, live = {}, []
    for key, value in session.state.items():
        try:
            state[key] = _codec.tagged(value, f"the session's state key {key!r}")
        except TypeError:
            live.append(key)
    return {"session": _codec.dump(session.model_copy(update={"state": {}})), "state": state, "live": live}


async def _recorded_state(snapshot: Json, store: SessionStore) -> dict[str, Any]:
    if "state" not in snapshot:  # Format 1 kept only its JSON.
        return dict(copy.deepcopy(snapshot["session"]["state"]))
    today = (await store.read()).state if snapshot["live"] else {}
    state = {key: _codec.untagged(value) for key, value in snapshot["state"].items()}
    return state | {key: today[key] for key in snapshot["live"] if key in today}
