"""The session as it was when a run began, which is what every attempt of the run starts from."""

import contextlib
import copy
import itertools
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from google.adk.auth import AuthCredential
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig

from flyteplugins.agents.core import DriftError, fingerprint
from flyteplugins.agents.core.adapter import Json, Outcome, Run

from . import _codec


@dataclass(frozen=True, kw_only=True)
class SessionStore:
    """Where a session is kept. It is `private` if it lives only as long as one call of `run_agent`."""

    service: BaseSessionService
    app_name: str
    user_id: str
    session_id: str
    create: bool
    private: bool = False

    async def find(self, config: GetSessionConfig | None = None) -> Session | None:
        app, user, session_id = self.app_name, self.user_id, self.session_id
        return await self.service.get_session(app_name=app, user_id=user, session_id=session_id, config=config)

    async def read(self, config: GetSessionConfig | None = None) -> Session:
        app, user, session_id = self.app_name, self.user_id, self.session_id
        session = await self.find(config)
        if session is None and not self.create:
            raise SessionNotFoundError(
                f"The session service has no session {session_id!r} for the user {user!r} of the app {app!r}. "
                "Check session_id=, user_id= and app_name=, or pass auto_create_session=True."
            )
        return session or await self.service.create_session(app_name=app, user_id=user, session_id=session_id)


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where an attempt starts.

    Attributes:
        session: What ADK works on. It has none of the events that earlier attempts have stored.
        stored: The service's own session, as it is now.
        is_from_earlier_release: The run was begun by a release that wrote all its events at its end.
    """

    session: Session
    stored: Session
    invocation_id: str
    is_from_earlier_release: bool


async def start(
    store: SessionStore,
    run: Run,
    config: GetSessionConfig | None,
    *,
    copy_history: bool,
    state_delta: Mapping[str, object],
) -> Start:
    """Record the session in a run's first attempt, and get it back in a later one.

    Without `copy_history`, only the bounds of the history are recorded, and a later attempt reads it from the service.
    """
    first: Session | None = None
    sent = _digests({key: value for key, value in state_delta.items() if not key.startswith(State.TEMP_PREFIX)})

    async def read() -> Json:
        nonlocal first
        first = await store.read(config)
        # A session that was built from the run's memory is the same in every attempt, so it needs no copy.
        copied = {} if run.memory else _to_snapshot(first, copy_history=copy_history)
        return {"invocation": f"e-{uuid.uuid4()}", "live_events": True, **copied} | ({"sent": sent} if sent else {})

    snapshot = await run.once("session", read)
    stored = first or await store.read()
    if first or "session" not in snapshot:
        now = first or await store.read(config)
        session = now.model_copy(update={"events": list(now.events), "state": dict(now.state)})
    else:
        session = _codec.load(Session, snapshot["session"])
        session.state = _recorded_state(snapshot, stored)
        if "history" in snapshot:
            session.events = _history(snapshot, stored)
            if session.id != stored.id:
                await _check_session_has_gone(run, replace(store, session_id=session.id), stored.id)
                _check_same_conversation(run, snapshot, stored.model_copy(update={"events": session.events}))
                session.id = stored.id
            elif not (stored.events or snapshot["history"] or run.forked):
                _check_same_state(run, "The session starts with", _digests(session.state), _digests(stored.state))
            _check_same_state(run, "The message's state_delta has", snapshot.get("sent", {}), sent)
    return Start(
        session=session,
        stored=stored,
        invocation_id=snapshot["invocation"],
        is_from_earlier_release="live_events" not in snapshot,
    )


def _to_snapshot(session: Session, *, copy_history: bool) -> Json:
    """Copy a session, with the types in its state. `live` lists the keys that are not stored, such as a client's."""
    state = storable_state(session.state)
    live = [key for key in session.state if key not in state]
    events = session.events
    bare = session.model_copy(update={"state": {}, "events": events if copy_history else []})
    snapshot = {"session": _codec.dump(bare), "state": state, "live": live}
    bounds = [event.id for event in (*events[:1], *events[-1:])]
    return snapshot if copy_history else {**snapshot, "history": bounds, "conversation": _conversation(session)}


def storable_state(state: Mapping[str, object]) -> dict[str, Json]:
    """Return state as it is recorded, without credentials and the values that cannot be stored."""
    stored = {}
    for key, value in state.items():
        if not isinstance(value, AuthCredential):
            with contextlib.suppress(TypeError):
                stored[key] = _codec.tagged(value, f"the session's state key {key!r}")
    return stored


def _digests(state: Mapping[str, object]) -> dict[str, str]:
    return {key: fingerprint({"is": Outcome.unrecorded(state[key]).value})[:12] for key in storable_state(state)}


def _may_go_on(run: Run) -> bool:
    return run.options.on_drift == "continue" and run.options._was_given("on_drift")


async def _check_session_has_gone(run: Run, recorded: SessionStore, session_id: str) -> None:
    """A new session may replace one that a restart has lost. Beside one that still exists, it may be another caller."""
    if run.options.run_id and not _may_go_on(run) and await recorded.find(GetSessionConfig(num_recent_events=1)):
        raise DriftError(
            f"Run {run.id!r} belongs to the session {recorded.session_id!r}, and this message was sent to the session "
            f"{session_id!r}. Give each session its own run_id=, or none. If this is the same work, send the message "
            'to the first session, or pass on_drift="continue".'
        )


def _check_same_state(run: Run, where: str, recorded: dict[str, str], now: dict[str, str]) -> None:
    """The same text with other state may be another request, which must not get this run's results."""
    if not _may_go_on(run) and (keys := sorted(key for key in recorded | now if recorded.get(key) != now.get(key))):
        raise DriftError(
            f"{where} other values for {', '.join(map(repr, keys))} than in the record of run {run.id!r}. To resume "
            'that run, undo the change or pass on_drift="continue". For a new request, use a new session_id or run_id.'
        )


def _recorded_state(snapshot: Json, stored: Session) -> dict[str, object]:
    if "state" not in snapshot:  # Format 1 kept only its JSON.
        return dict(copy.deepcopy(snapshot["session"]["state"]))
    state = {key: _codec.untagged(value) for key, value in snapshot["state"].items()}
    return state | {key: stored.state[key] for key in snapshot["live"] if key in stored.state}


def _history(snapshot: Json, stored: Session) -> list[Event]:
    ids = [event.id for event in stored.events]
    if not snapshot["history"] and snapshot["session"]["id"] == stored.id:
        return []
    if snapshot["history"] and set(snapshot["history"]) <= set(ids):
        first, last = map(ids.index, snapshot["history"])
        return stored.events[first : last + 1]
    # The service has lost the session, and the program has built it again.
    return list(itertools.takewhile(lambda event: event.invocation_id != snapshot["invocation"], stored.events))


def _conversation(session: Session) -> str:
    """Digest what the user has said in a session or, if that is nothing, the state that it was made with."""
    said = [_codec.text(event.content) for event in session.events if event.author == "user"]
    return fingerprint({"said": said} if said else {"state": Outcome.unrecorded(session.state).value})[:16]


def _check_same_conversation(run: Run, snapshot: Json, session: Session) -> None:
    if _conversation(session) != snapshot["conversation"]:
        raise DriftError(
            f"Run {run.id!r} was recorded in the session {snapshot['session']['id']!r}, and the session "
            f"{session.id!r} has another history or starts with another state. Give each session an id that is the "
            "same in every attempt and is not a UUID, or give each message its own run_id=."
        )
