"""Hand a program's prompts to the CLI at the same points in every attempt.

The CLI adds a prompt that comes while it works to the results of the running calls, or else keeps it for when it has
answered. So we hold such a prompt until a hook shows that the CLI is at one of those points, and record which.
"""

import asyncio
import copy
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

import claude_agent_sdk as sdk

from flyteplugins.agents.core import ConfigError, DriftError
from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._codec import blocks
from ._history import digest
from ._model import Conversation

_IDLE = "idle"


def as_message(content: str | list[Json], session_id: str = "default") -> Json:
    message = {"role": "user", "content": content}
    return {"type": "user", "message": message, "parent_tool_use_id": None, "session_id": session_id}


def content_of(prompt: Json) -> Json:
    return prompt["message"]["content"]


class Prompts:
    """The prompts of a run that takes more than one. The program calls `add` and `close`, and the run does the rest.

    Attributes:
        client: The SDK's client, once the CLI has started.
        error: What a stream of prompts raised.
        setup: The requests that the CLI gets before the first prompt, such as for another model.
        hold_messages: Keeps the next messages from the program until it interrupts, or for that many seconds.
        is_verbatim: The CLI takes no prompt for a command.
        is_busy: The CLI has a prompt that it has not answered. It `has_begun` once it has started on the response.
    """

    def __init__(self) -> None:
        self.client: sdk.ClaudeSDKClient | None = None
        self.setup: list[Callable[[sdk.ClaudeSDKClient], Awaitable[object]]] = []
        self.hold_messages: Callable[[float], None] = lambda _: None
        self.main: Conversation | None = None
        self.error: Exception | None = None
        self.is_verbatim = False
        self.is_closed = False
        self.is_busy = False
        self.has_begun = False
        self._given: list[Json] = []
        self._sent: list[str] = []
        self._queued: set[str] = set()
        self._checked = 0
        self._answered = 0
        self._busy_since = 0.0
        self._has_met_interrupt = False
        self._lock = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def has_first(self) -> bool:
        return bool(self._given)

    @property
    def first(self) -> Json:
        return content_of(self._given[0])

    @property
    def is_idle(self) -> bool:
        """Whether every prompt so far has been answered."""
        return not self.is_busy and len(self._sent) >= len(self._given)

    def add(self, prompt: Json, *, check_command: bool = False) -> None:
        """Take the program's next prompt, as a message of the SDK's input stream.

        `check_command` refuses a session command at once. Otherwise it ends the attempt when its turn comes.
        """
        message = prompt.get("message") if isinstance(prompt, dict) and prompt.get("type") == "user" else None
        if not (isinstance(message, dict) and isinstance(message.get("content"), str | list)):
            raise ConfigError(
                f'A prompt must be like {{"type": "user", "message": {{"content": ...}}}}, not {prompt!r}.'
            )
        if check_command:
            check_recordable(message["content"])
        if self.is_idle:
            self._busy_since, self._has_met_interrupt = time.monotonic(), False
        self._given.append(copy.deepcopy(prompt))
        self.notify()

    async def add_all(self, stream: AsyncIterable[Json]) -> None:
        """Take each prompt of a stream. As in the SDK, the end of the stream is the end of the conversation."""
        try:
            async for prompt in stream:
                if self.is_closed:
                    return
                self.add(prompt)
        except Exception as error:  # noqa: BLE001 - the run raises it, once the prompts so far have been answered
            self.error = error
        self.close()

    def close(self) -> None:
        """Say that no prompt follows."""
        self.is_closed = True
        self.notify()

    def notify(self) -> None:
        """Wake whatever is in `until`."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    def note_interrupt(self) -> None:
        """Note that the program has asked to interrupt the response in progress."""
        self._has_met_interrupt = True

    def await_interrupt(self, seconds: float) -> None:
        """Hold back the end of a replayed response, which the program first interrupted after that many seconds."""
        if not self._has_met_interrupt:
            self._has_met_interrupt = True
            self.hold_messages(seconds)

    async def interrupt(self) -> None:
        """Interrupt the response in progress, once any recorded part of it has been replayed."""
        await self.until(lambda: self.has_begun or self.is_idle)
        assert self.client is not None
        main, answered = self.main, self._answered
        if main and main.responses and not self.is_idle:
            await self.until(lambda: self._answered > answered or not main.went_on())
            if await main.end() or self._answered > answered:
                return
            unfinished = [step.key for step in main.steps if not step.over.done()]
            main.responses.expect_interrupt(unfinished, time.monotonic() - self._busy_since)
        await self.client.interrupt()

    def follow(self, frame: Json) -> None:
        """Note when the CLI begins and ends a response, given a line of its output."""
        if frame["type"] == "result":
            self._queued.difference_update(frame.get("user_message_uuids") or ())
            self.is_busy, self.has_begun = bool(self._queued), False
            self._answered, self._has_met_interrupt = self._answered + 1, False
            self.notify()
        elif frame.get("subtype") == "init":
            self.has_begun = True
            self.notify()
        elif frame.get("state") == "idle" and self._queued and not self.has_begun:  # The CLI has dropped them.
            self._queued.clear()
            self.is_busy = False
            self.notify()

    async def lead(self, main: Conversation) -> None:
        """Send each prompt that finds the CLI idle, until the last has been answered."""
        self.main, main.on_turn = main, self.notify
        while True:
            await self.until(lambda: not self.is_busy)
            with main.run.resting():
                await self.until(lambda: self.is_closed or not self.is_idle)
            if self.is_idle:
                self._check_replayed(main)
                if self.error:
                    raise self.error
                return
            await self.release(_IDLE)

    async def release(self, point: str) -> None:
        """Send the prompts that belong at this point. It is a hook's event, unless the CLI is idle."""
        main = self.main
        assert main is not None
        async with self._lock:
            self._check_replayed(main)
            while prompt := await self._next(main, point):
                if len(self._sent) < len(self._given):
                    self._checked = len(self._sent) + 1
                self._sent.append(digest(content_of(prompt)))
                main.new_prompts += self._sent[-1:] if len(self._sent) > 1 else []
                self.is_busy = True
                if point != _IDLE:  # Only a result that lists its id shows that it needs no response of its own.
                    prompt = prompt | {"uuid": prompt.get("uuid") or str(uuid.uuid4())}
                    self._queued.add(prompt["uuid"])
                await self._send(prompt)
                if point == _IDLE:
                    return

    async def _next(self, main: Conversation, point: str) -> Json:
        """Return the next prompt if it belongs here, once that is recorded."""
        number = len(self._sent) + 1
        given = self._given[number - 1] if number <= len(self._given) else None
        if given and main.responses and not self.is_verbatim:
            check_recordable(content_of(given))
        if number == 1:  # It identifies the run.
            return given
        notes = await main.notes.read(name := f"prompt-{number}")
        note = next((one for one in reversed(notes) if one["position"] == main.position), None)
        if point != _IDLE and (note["point"] != point if note else main.went_on() or await main.end()):
            return None
        if given is None:  # If there is a note, the program is slower than in the first attempt.
            return note and note["prompt"]
        is_recorded = bool(note and content_of(note["prompt"]) == content_of(given))
        if note and not is_recorded and main.went_on() and main.run.options.on_drift != "rerun":
            raise _another_prompt(main, number)
        if point == _IDLE:
            await main.run.before_prompt(is_recorded=is_recorded)
        if is_recorded:
            return given
        if main.responses:
            await main.responses.accept_failure()
        await main.notes.add(name, {"position": main.position, "point": point, "prompt": given})
        return given

    def _check_replayed(self, main: Conversation) -> None:
        """Compare the prompts that were sent from the record with those that the program has given since."""
        for place in range(self._checked, min(len(self._sent), len(self._given))):
            if self._sent[place] != digest(content_of(self._given[place])):
                raise _another_prompt(main, place + 1)
            self._checked = place + 1

    async def _send(self, prompt: Json) -> None:
        async def stream() -> AsyncIterator[Json]:
            yield dict(prompt)

        assert self.client is not None
        await self.client.query(stream())


def check_recordable(content: Json) -> None:
    """Refuse a prompt that would move the CLI to another session."""
    words = [word for block in blocks({"content": content})[:1] for word in block.get("text", "").split(maxsplit=1)]
    if words and words[0] in _cli.SESSION_COMMANDS:
        raise ConfigError(
            f"The command {words[0]} would move the CLI to another session, which a run cannot follow. Start another "
            "client for another conversation, or set verbatim_prompts=True to send the command as text."
        )


def _another_prompt(main: Conversation, number: int) -> DriftError:
    return DriftError(
        f"Run {main.run.id!r} was recorded with another prompt number {number}. Send the same prompts again, use a new "
        'run_id= for a new conversation, or pass on_drift="rerun" to redo this one from that prompt.'
    )
