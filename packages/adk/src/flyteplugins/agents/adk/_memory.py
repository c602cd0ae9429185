"""Load a stored conversation into a session, and store a run's events as the conversation's next exchange."""

from google.adk.events import Event
from google.adk.sessions import InMemorySessionService, State

from flyteplugins.agents.core.adapter import Memory, to_json

from . import _codec
from ._snapshot import SessionStore


async def restore(store: SessionStore, memory: Memory) -> None:
    assert isinstance(store.service, InMemorySessionService)
    session = await store.service.create_session(
        app_name=store.app_name, user_id=store.user_id, session_id=store.session_id, state=_codec.untagged(memory.state)
    )
    await store.service.append_events(session, [_codec.load(Event, event) for event in memory.messages])


def exchange(events: list[Event]) -> Memory:
    """Convert events to a memory. State is stored separately, so it survives when `memory_window` drops events."""
    changes = {key: value for event in events for key, value in event.actions.state_delta.items()}
    state = {key: _codec.tagged(value) for key, value in changes.items() if not key.startswith(State.TEMP_PREFIX)}
    bare: dict[str, dict[str, object]] = {"state_delta": {}, "artifact_delta": {}}
    agent_events = [event.model_copy(update={"actions": event.actions.model_copy(update=bare)}) for event in events]
    return Memory(
        [_codec.dump(event) for event in agent_events if event.content or event.actions.compaction], to_json(state)
    )
