"""Which run a message to the user's own runner belongs to."""

import re
from typing import NamedTuple

from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from flyteplugins.agents.core import ConfigError, Runs, RunStatus, fingerprint
from flyteplugins.agents.core.adapter import Json, recorded_runs

from . import _codec, _sdk
from ._snapshot import SessionStore
from ._transcript import SIGN_IN

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")


class _RunId(NamedTuple):
    """The end of a run's id: its number in the session, how many messages came before its own, and their digest."""

    number: int
    position: int
    message: str


def run_input(store: SessionStore, message: types.Content | None) -> Json:
    """What tells a run from the others of its task or job. A session's id that was made at random does not."""
    session = None if _UUID.fullmatch(store.session_id) else store.session_id
    has_credential = any(result.name == SIGN_IN for result in _results(message))
    where = fingerprint({"app": store.app_name, "user": store.user_id, "session": session})
    return [_digest(message) if has_credential else message and _codec.dump(message), where]


class Conversation:
    """The runs of one session outside a task or a job. Their ids say which message each of them answers."""

    def __init__(self, store: SessionStore, session: Session | None) -> None:
        where = fingerprint({"app": store.app_name, "user": store.user_id, "session": store.session_id})
        self._prefix = f"adk-{where[:20]}-"
        events = _sdk.without_rewound(session.events) if session else []
        self._messages = [event for event in events if event.author == "user" and event.content]

    async def run_id(self, message: types.Content | None) -> tuple[str, bool]:
        """Return the id of the run for a message, and whether that run has been recorded before."""
        runs, position, digest = await self._runs(), len(self._messages), _digest(message)
        if runs and await self._is_unfinished(runs[-1]):
            if runs[-1].message == digest and self._is_current(runs[-1]):
                return self._spelled(runs[-1]), True
            # A session in memory is lost in a crash, and its program sends every message again.
            for run in _leading_to_last(runs):
                if (run.position, run.message) == (position, digest):
                    return self._spelled(run), True
        return self._spelled(_RunId(runs[-1].number + 1 if runs else 1, position, digest)), False

    async def unfinished_message(self, invocation_id: str) -> types.Content | None:
        """Return the message to send again, for a client that resumes an invocation by its id, as ADK allows."""
        last = (await self._runs())[-1:]
        if not (last and self._is_current(last[0]) and last[0].message != _digest(None)):
            return None
        event: Event | None = next(iter(self._messages[last[0].position :]), None)
        if event is None or event.invocation_id != invocation_id or not await self._is_unfinished(last[0]):
            return None
        if _digest(event.content) != last[0].message:
            raise ConfigError(
                f"Invocation {invocation_id!r} is unfinished, and a plug-in has changed the message that began it. "
                "Send that message again, without invocation_id, to resume it."
            )
        return event.content

    def _is_current(self, run: _RunId) -> bool:
        """Whether the user has said nothing since a run's message. The run's own waits add function responses."""
        later = self._messages[run.position + 1 :]
        return len(self._messages) >= run.position and all(_results(event.content) for event in later)

    async def _runs(self) -> list[_RunId]:
        ends = (run_id.removeprefix(self._prefix).split("-") for run_id in await recorded_runs(self._prefix))
        return sorted(_RunId(int(end[0]), int(end[1]), end[2]) for end in ends if len(end) == len(_RunId._fields))

    async def _is_unfinished(self, run: _RunId) -> bool:
        return (await Runs().get(self._spelled(run))).status not in (RunStatus.FINISHED, RunStatus.CANCELLED)

    def _spelled(self, run: _RunId) -> str:
        return f"{self._prefix}{run.number}-{run.position}-{run.message}"


def _leading_to_last(runs: list[_RunId]) -> list[_RunId]:
    """The runs whose messages were in the session when the last run began, and that run."""
    chain: list[_RunId] = []
    for run in runs:
        chain = [*(earlier for earlier in chain if earlier.position < run.position), run]
    return chain


def _results(message: types.Content | None) -> list[types.FunctionResponse]:
    return [part.function_response for part in (message and message.parts) or () if part.function_response]


def _digest(message: types.Content | None) -> str:
    return fingerprint({"parts": message and [_codec.dump(part) for part in message.parts or ()]})[:12]
