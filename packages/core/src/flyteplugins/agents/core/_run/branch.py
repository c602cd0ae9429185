"""A sequence of model turns."""

import time
from collections.abc import Awaitable, Callable

from .._codec import Json, dumps
from .._errors import AgentError, DriftError
from .._flyte.trace import traced
from .._journal.protocol import Entry
from .._text import logger, printable
from . import drift, history
from .attempt import Attempt
from .call import Execute
from .calls import TurnCalls
from .outcome import Outcome
from .replay import refuse_live
from .scope import CallScope
from .steps import Answer, Call, Prompt


class Branch:
    """One conversation with a model: turns that follow each other, and the tool calls that each asks for."""

    def __init__(self, attempt: Attempt, prefix: str, generation: int) -> None:
        self._attempt = attempt
        self._prefix = prefix
        # A turn counts only if its generation is at least that of the turn before: redoing one outdates the rest.
        self._generation = generation
        self._turns = 0
        self._messages_seen = 0
        self._recorded_configuration: dict[str, Json] = {}
        self._calls: TurnCalls | None = None
        self._before_first = TurnCalls(attempt, f"{prefix}turn-0", generation, ())
        self._asking_failed = False
        self._answered_at = 0.0

    @property
    def _next_path(self) -> str:
        return f"{self._prefix}turn-{self._turns + 1}"

    async def turn(self, prompt: Prompt, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        """The next turn: the recorded answer, or else what `ask` gets from the model, once that is durable.

        An exception from `ask` is not recorded, and calling `turn` again retries the same turn.
        """
        attempt, path = self._attempt, self._next_path
        attempt.check()
        configuration, messages = drift.configuration(prompt), drift.new_messages(prompt, self._messages_seen)
        step = attempt.recorder.history.step(path)
        generation = max(step.generation, self._generation)
        entry = step.result if step.generation == generation else None
        try:
            if entry and not await self._stands(entry, configuration, messages):
                entry, generation = None, attempt.recorder.history.next_generation()
            replayed = entry is not None
            attempt.emit("turn_start", path, replayed=replayed, turn=self._turns + 1, model=prompt.model)
            entry = entry or await self._ask(generation, configuration, messages, ask)
        except AgentError as error:
            attempt.stop(error)
            raise

        answer = history.answer_from(entry, replayed=replayed)
        if replayed and answer.text:
            attempt.emit("text_delta", path, replayed=True, turn=self._turns + 1, text=answer.text)
        attempt.recorder.history.forget(path)
        self._turns += 1
        self._generation = generation
        self._messages_seen = len(prompt.messages)
        self._recorded_configuration = entry.data.get("configuration", self._recorded_configuration)
        self._calls = TurnCalls(attempt, path, generation, answer.calls)
        self._asking_failed, self._answered_at = False, time.monotonic()
        attempt.emit(
            "turn_end",
            path,
            replayed=replayed,
            turn=self._turns,
            model=self._recorded_configuration["model"],
            text=answer.text,
            calls=[call.name for call in answer.calls],
            tokens=answer.tokens,
            seconds=history.seconds_of(entry),
        )
        return answer

    def text(self, delta: str) -> None:
        """Pass on a piece of the answer that `ask` is receiving."""
        self._attempt.emit("text_delta", self._next_path, turn=self._turns + 1, text=delta)

    def asked_for(self, call_id: str) -> Call | None:
        """The call with this id in the latest turn, if there is one."""
        return self._calls.find(call_id) if self._calls else None

    async def call(self, call: Call, execute: Execute) -> Outcome:
        """A tool call of the latest turn: its recorded outcome, or else that of `execute`, once that is durable.

        An exception from `execute` is not recorded.
        """
        calls = self._calls or TurnCalls(self._attempt, self._next_path, self._generation, ())
        return await calls.run(call, execute)

    async def step(self, call: Call, execute: Execute) -> Outcome:
        """As `call`, for work that the model did not ask for by id, such as a function that makes the run's output.

        It is found by the latest turn, its name, its id, and how many such steps came before it in that turn.
        """
        calls = self._calls or self._before_first
        return await calls.run(calls.add(call), execute)

    async def _ask(
        self, generation: int, configuration: dict[str, Json], messages: str, ask: Callable[[], Awaitable[Answer]]
    ) -> Entry:
        attempt, path = self._attempt, self._next_path
        refuse_live(attempt.run_id, path)
        digests: dict[str, Json] = {"messages": messages}
        if configuration != self._recorded_configuration:
            digests["configuration"] = configuration

        async def record() -> Entry:
            began = time.monotonic()
            try:
                answer = await ask()
            except Exception:
                self._asking_failed = True
                raise
            attempt.paid += answer.tokens
            return await attempt.recorder.write(
                history.timed(history.turn_entry(path, generation, answer, digests), began)
            )

        if not attempt.options.durable:
            return await record()
        return await traced("model_turn", f"{attempt.run_id}/{path}.{generation}", record, lambda e: dumps(e.value))

    async def _stands(self, entry: Entry, configuration: dict[str, Json], messages: str) -> bool:
        """Whether to replay a recorded turn, given how this attempt's request differs from the recorded one."""
        attempt, policy = self._attempt, self._attempt.options.on_drift
        recorded = entry.data.get("configuration", self._recorded_configuration)
        changes = drift.changes(recorded, configuration)
        if entry.data["messages"] != messages:
            changes.append("the new messages")
        if not changes:
            return True

        summary = printable(f"Run {attempt.run_id!r} differs from its record at {entry.path}: {', '.join(changes)}.")
        lost = drift.lost_tools(history.answer_from(entry, replayed=True).calls, recorded, configuration)
        is_news = policy != "continue" or not attempt.drift_seen.issuperset(changes)
        attempt.drift_seen.update(changes)
        if is_news:
            await attempt.drifted(entry.path, changes)
        if policy == "rerun":
            done = {
                e.data["tool"] for e in attempt.recorder.history.finished_tools() if e.path.startswith(self._prefix)
            }
            again = f" These tools have finished and may run again: {', '.join(sorted(done))}." if done else ""
            logger.warning("%s Asking the model again from there.%s", summary, printable(again))
            return False
        if lost:
            raise DriftError(
                f"{summary} That turn called `{printable('`, `'.join(lost))}`, which the agent no longer has. "
                'Put it back, or pass on_drift="rerun" to ask the model again.'
            )
        if policy == "raise":
            raise DriftError(
                f'{summary} Undo the change, or pass on_drift="continue" to keep the recorded steps, '
                'or "rerun" to redo them.'
            )
        if is_news:
            logger.warning("%s The recorded steps stand; the change applies from the first new one.", summary)
        return True


def scope_of(branch: Branch, call: Call) -> CallScope | None:
    return branch._calls.scope(call) if branch._calls else None


def asking_failed(branch: Branch) -> bool:
    """Whether the last thing that happened in a branch was a request that got no answer."""
    return branch._asking_failed


async def reject_last_answer(branches: list[Branch]) -> None:
    """Have the retry ask again for the newest answer, unless one of its tool calls has started."""
    branch = max(branches, key=lambda b: b._answered_at, default=None)
    if branch and branch._calls and not branch._calls.started:
        recorder = branch._attempt.recorder
        await recorder.write(Entry(kind="redo", path=branch._calls.turn, generation=recorder.history.next_generation()))
