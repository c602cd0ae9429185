"""What `adk run`, `adk web` and `adk api_server` need, since they choose their sessions' ids themselves."""

import dataclasses
import shlex
import sys

from google.adk.sessions import Session, State
from google.genai import types

from flyteplugins.agents.core import ConfigError

from . import _codec, _identity
from ._sdk import Command
from ._snapshot import SessionStore


def check_run_id(command: Command, run_id: str | None) -> None:
    if run_id and command.is_server:
        raise ConfigError(
            f"FlyteDurability(run_id={run_id!r}) names the work of one script, so a server could give one caller the "
            "answers of another. Remove run_id=. A message then resumes when it is sent to the same session again."
        )


async def session_to_use(command: Command, store: SessionStore, message: types.Content | None) -> SessionStore:
    """Return the session for a message to `adk run`, which makes a new one at each start unless it is given an id.

    At the prompt, a first message that repeats the previous conversation's unfinished one goes on in that conversation.
    """
    if not (new := await store.find()) or new.events or not (previous := await _previous_session(store)):
        return store
    earlier = dataclasses.replace(store, session_id=previous.id)
    conversation = _identity.Conversation(earlier, previous)
    if not (unfinished := await conversation.interrupted_message()):
        return store
    is_same_state = all(previous.state.get(key) == value for key, value in _own_state(new).items())
    if command.session and is_same_state and _identity.is_same_message(unfinished, message):
        _tell(f"This message is unfinished in the session {previous.id!r}, so that conversation goes on.")
        command.session.id = previous.id  # The command reads this for its later messages, and for --save_session.
        return earlier
    text = shlex.quote(_codec.text(unfinished) or "YOUR_ANSWER")
    _tell(
        "The previous conversation has an unfinished message, and this one starts afresh. To finish it, run: "
        f"adk run --session_id {previous.id} AGENT_FOLDER {text}"
    )
    return store


def _tell(notice: str) -> None:
    """Write to the terminal, since `adk run` sends all logging to a file."""
    sys.stderr.write(f"{notice}\n")


async def _previous_session(store: SessionStore) -> Session | None:
    """The user's latest session that has events and an id that ADK made up."""
    listed = await store.service.list_sessions(app_name=store.app_name, user_id=store.user_id)
    unnamed = [one for one in listed.sessions if _identity.is_random(one.id)]
    for one in sorted(unnamed, key=lambda one: one.last_update_time, reverse=True):
        if (session := await dataclasses.replace(store, session_id=one.id).find()) and session.events:
            return session
    return None


def _own_state(session: Session) -> dict[str, object]:
    shared = (State.APP_PREFIX, State.USER_PREFIX)
    return {key: value for key, value in session.state.items() if not key.startswith(shared)}
