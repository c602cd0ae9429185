"""A conversation as the start of a session, and a run's events as its next exchange."""

from google.adk.events import Event
from google.adk.sessions import InMemorySessionService, State

from flyteplugins.agents.core.adapter import Memory, to_json

from . import _codec
from ._session import Store


async def restore(store: Store, memory: Memory) -> None:
    assert isinstance(store.service, InMemorySessionService)
    session = await store.service.create_session(
        app_name=store.app_name, user_id=store.user_id, session_id=store.session_id, state=_codec.untagged(memory.state)
    )
    await store.service.append_events(session, [_codec.load(Event, event) for event in memory.messages])


def exchange(events: list[Event]) -> Memory:
    """State is kept beside the events, so that it outlasts a window that leaves them out."""
    changes = {key: value for event in events for key, value in event.actions.state_delta.items()}
    state = {key: _codec.tagged(value) for key, value in changes.items() if not key.startswith(State.TEMP_PREFIX)}
    bare: dict[str, dict[str, object]] = {"state_delta": {}, "artifact_delta": {}}
    said = [event.model_copy(update={"actions": event.actions.model_copy(update=bare)}) for event in events]
    return Memory([_codec.dump(event) for event in said if event.content], to_json(state))
