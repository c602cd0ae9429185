"""Which run a message to the user's own runner belongs to."""

import itertools
import logging
import re
import threading
from typing import NamedTuple

from google.adk.events import Event
from google.adk.sessions import InMemorySessionService, Session
from google.genai import types

from flyteplugins.agents.core import ConfigError, Runs, RunStatus, fingerprint
from flyteplugins.agents.core.adapter import Json, Run, recorded_runs

from . import _codec, _sdk
from ._snapshot import SessionStore
from ._transcript import SIGN_IN

logger = logging.getLogger("flyteplugins.agents")

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
# What `time.time()` and `datetime.now()` give: a number or a time of day with at least four decimals.
_CLOCK_READING = re.compile(r"(\d{4}-\d\d-\d\d[T ])?(\d\d:\d\d:\d\d|(?<![\d.])\d{2,})\.\d{4,}")


class _RunId(NamedTuple):
    """The end of a run's id: its number in the session, how many messages came before its own, and their digest."""

    number: int
    position: int
    message: str


def run_input(store: SessionStore, message: types.Content | None) -> Json:
    """What tells a run from the others of its task or job. A session's id that was made at random does not."""
    session = None if is_random(store.session_id) else store.session_id
    has_credential = any(result.name == SIGN_IN for result in _results(message))
    where = fingerprint({"app": store.app_name, "user": store.user_id, "session": session})
    return [_digest(message) if has_credential else message and _codec.dump(_timeless(message)), where]


def is_random(session_id: str) -> bool:
    return bool(_UUID.fullmatch(session_id))


def is_same_message(first: types.Content | None, second: types.Content | None) -> bool:
    return _digest(first) == _digest(second)


async def as_first_sent(run: Run, message: types.Content) -> types.Content:
    """Return the message that a run began with. An answer to a call may come again with another time in it."""
    if not run.options.durable or _timeless(message) == message:
        return message

    async def read() -> Json:
        return _codec.dump(message)

    if (first := await run.once("message", read)) == _codec.dump(message):
        return message
    logger.warning("Run %r was first given this answer with another time in it. The first answer stands.", run.id)
    return _codec.load(types.Content, first)


def _timeless(message: types.Content) -> types.Content:
    """Blank the clock readings in the text of a message's function responses. Their calls' ids tell them apart."""
    if not (results := _results(message)) or any(result.name == SIGN_IN or not result.id for result in results):
        return message

    def blanked(value: Json) -> Json:
        if isinstance(value, dict):
            return {key: blanked(item) for key, item in value.items()}
        if isinstance(value, list):
            return [blanked(item) for item in value]
        return _CLOCK_READING.sub("<time>", value) if isinstance(value, str) else value

    copied = message.model_copy(deep=True)
    for result in _results(copied):
        result.response = blanked(result.response)
    return copied


def is_lost_in_a_restart(store: SessionStore) -> bool:
    """Whether neither a session nor its id outlasts the process, so that no later message can name it."""
    return isinstance(store.service, InMemorySessionService) and is_random(store.session_id)


class _Unfinished(NamedTuple):
    digest: str
    session: str
    has_failed: bool


class NamedRuns:
    """The runs of a plug-in that has a `run_id`. A program that sends the same messages again gets the same ids.

    The first message gets the id itself. A later one adds a digest of its input, and its number among those alike.
    """

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._first: str | None = None
        self._taken: set[str] = set()
        self._unfinished: dict[str, _Unfinished] = {}
        self._lock = threading.Lock()  # `Runner.run` answers each message on a thread of its own.

    def take(self, store: SessionStore, message: types.Content | None) -> str:
        """Return the id for a message. After it, no other unfinished run of its session can be resumed."""
        digest, session = _input_digest(store, message), _place(store)
        numbered = (f"{self._run_id}-{digest}-{number}" for number in itertools.count(1))
        with self._lock:
            fitting = (
                run_id
                for run_id, left in self._unfinished.items()
                if left.digest == digest and (left.session == session or left.has_failed)
            )
            resumed = next(fitting, None)
            self._unfinished = {
                run_id: left
                for run_id, left in self._unfinished.items()
                if run_id != resumed and left.session != session
            }
            if resumed:
                return resumed
            self._first = self._first or digest
            ids = itertools.chain([self._run_id] if digest == self._first else [], numbered)
            self._taken.add(run_id := next(one for one in ids if one not in self._taken))
        return run_id

    def give_back(self, run_id: str, store: SessionStore, message: types.Content | None, *, has_failed: bool) -> None:
        """Let the same message have the id of its unfinished run again. After a failure, it may in any session."""
        with self._lock:
            self._unfinished[run_id] = _Unfinished(_input_digest(store, message), _place(store), has_failed)


def _input_digest(store: SessionStore, message: types.Content | None) -> str:
    return fingerprint({"input": run_input(store, message)})[:12]


def _place(store: SessionStore) -> str:
    return fingerprint({"app": store.app_name, "user": store.user_id, "session": store.session_id})


class Conversation:
    """The runs of one session outside a task or a job. Their ids say which message each of them answers."""

    def __init__(self, store: SessionStore, session: Session | None) -> None:
        self._prefix = f"adk-{_place(store)[:20]}-"
        events = _sdk.without_rewound(session.events) if session else []
        self._messages = [event for event in events if event.author == "user" and event.content]
        active = {event.id for event in events}
        rewound = [event for event in (session.events if session else ()) if event.id not in active and event.content]
        self._latest_rewound = max((event.timestamp for event in rewound), default=0)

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
            if 0 < position == runs[-1].position:
                logger.warning(
                    "Run %r is unfinished, and was given another message at this point of the conversation. This one "
                    "starts a new run, which may repeat that run's calls. To resume, send the same message, with no "
                    "time or random value in it.",
                    self._spelled(runs[-1]),
                )
        # A program may also make the session anew for each message, so that later runs have not built on this one.
        openings = [run for run in runs if (run.position, run.message) == (0, digest)]
        is_opening = [_digest(event.content) for event in self._messages[:2]] in ([], [digest])
        if is_opening and openings and await self._is_unfinished(openings[-1]):
            return self._spelled(openings[-1]), True
        return self._spelled(_RunId(runs[-1].number + 1 if runs else 1, position, digest)), False

    async def unfinished_message(self, invocation_id: str) -> Event | None:
        """Return the event of the message to send again, for a client that resumes an invocation by its id."""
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
        return event

    async def interrupted_message(self) -> types.Content | None:
        """Return the session's last message, if its run is unfinished and no process is working on it."""
        last = (await self._runs())[-1:]
        if not (last and self._is_current(last[0]) and await self._is_unfinished(last[0])):
            return None
        is_running = (await Runs().get(self._spelled(last[0]))).status == RunStatus.RUNNING
        messages = self._messages[last[0].position :]
        return messages[0].content if messages and not is_running else None

    def _is_current(self, run: _RunId) -> bool:
        """Whether the user has said nothing since a run's message. The run's own waits add function responses."""
        later = self._messages[run.position + 1 :]
        return len(self._messages) >= run.position and all(_results(event.content) for event in later)

    async def _runs(self) -> list[_RunId]:
        ends = (run_id.removeprefix(self._prefix).split("-") for run_id in await recorded_runs(self._prefix))
        return sorted(_RunId(int(end[0]), int(end[1]), end[2]) for end in ends if len(end) == len(_RunId._fields))

    async def _is_unfinished(self, run: _RunId) -> bool:
        """A run whose events have been rewound is over too, since a resume would not store them again."""
        found = await Runs().get(self._spelled(run))
        has_ended = found.status in (RunStatus.FINISHED, RunStatus.CANCELLED)
        return not has_ended and found.started.timestamp() > self._latest_rewound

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
    return fingerprint({"parts": message and [_codec.dump(part) for part in _timeless(message).parts or ()]})[:12]
