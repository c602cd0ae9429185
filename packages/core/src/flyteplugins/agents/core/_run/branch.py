"""A sequence of model turns."""

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import TypeVar

from .._codec import Json, digest, dumps
from .._errors import AgentError
from .._flyte.trace import traced
from .._records import encoding
from .._records.entries import Turn
from .._records.paths import StepPath
from . import context_raised, drift, meter, streams
from .attempt import Attempt
from .call import Execute, Writes
from .calls import TurnCalls, is_settled
from .decision import DecisionPoint
from .failure import blame_provider
from .identity import FOR_ANOTHER_CALLER
from .outcome import Outcome
from .results import answer_from
from .scope import CallScope
from .step import Drift, Step, run_step
from .steps import Answer, Call, Prompt

T = TypeVar("T")


class Branch:
    """One conversation with a model: turns that follow each other, and the tool calls that each asks for."""

    def __init__(self, attempt: Attempt, prefix: StepPath, generation: int) -> None:
        self._attempt = attempt
        self._path = prefix
        # A turn counts only if its generation is at least that of the turn before: redoing one outdates the rest.
        self._generation = generation
        self._turns = 0
        self._messages_seen = 0
        self._recorded_configuration: dict[str, Json] = {}
        self._spare_keys: list[list[str]] = []
        self._calls = TurnCalls(attempt, prefix.turn(0), self._generation, Answer(payload=None), (), [])
        self._decisions: Counter[str] = Counter()
        self._answered_at = 0.0
        self._model = ""
        self._has_text = False
        self._blamed_for: BaseException | None = None

    async def turn(self, prompt: Prompt, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        """Take the next turn: return the recorded answer, or else what `ask` gets from the model, once it is durable.

        An exception from `ask` is not recorded, and calling `turn` again retries the same turn.
        """
        attempt, number = self._attempt, self._turns + 1
        path = self._path.turn(number)
        configuration = drift.configuration(prompt, attempt.tool_params)
        messages = drift.new_messages(prompt, self._messages_seen)
        step = Step(
            path=path,
            generation=self._generation,
            action=path,
            compare=lambda recorded: self._compare(recorded, configuration, messages),
            announce=lambda replayed: attempt.emit(
                "turn_start", path, replayed=replayed, turn=number, model=prompt.model
            ),
            execute=lambda generation: self._ask(path, generation, configuration, messages, ask),
        )
        try:
            entry, replayed = await run_step(attempt, step)
        except AgentError as error:  # Unlike a provider's error, this is not for the SDK to retry.
            attempt.stop(error)
            raise

        answer = answer_from(entry, replayed=replayed)
        if replayed and answer.text:
            attempt.emit("text_delta", path, replayed=True, turn=number, text=answer.text)
        attempt.state.forget(path)
        self._turns, self._generation, self._messages_seen = number, entry.generation, len(prompt.messages)
        self._recorded_configuration = entry.configuration or self._recorded_configuration
        self._spare_keys += attempt.state.kept_keys.get(path, ())
        offered = self._recorded_configuration["tools"]
        self._calls = TurnCalls(attempt, path, entry.generation, answer, offered, self._spare_keys)
        self._decisions.clear()
        self._answered_at = time.monotonic()
        attempt.report(entry, replayed=replayed, model=self._recorded_configuration["model"])
        return answer

    def text(self, delta: str) -> None:
        """Pass on a piece of the answer that `ask` is receiving."""
        self._has_text = True
        self._attempt.emit("text_delta", self._path.turn(self._turns + 1), turn=self._turns + 1, text=delta)

    async def stream_or(
        self, streamed: Callable[[], Awaitable[T]], plain: Callable[[], Awaitable[T]], *, checked: bool = True
    ) -> T:
        """Within `ask`, make a request that the SDK did not ask to stream.

        This awaits `streamed` if the run is streaming, and `plain` if it is not or if the model gives no stream. To
        say that a stream cannot stand for a plain answer, `streamed` raises `NotImplementedError`. If it cannot tell
        half a stream from a whole one, pass `checked=False`. A job, whose caller asked for no stream, then gets none.
        """
        *_, outermost = self._attempt.with_outer()
        is_wanted = self._attempt.streaming and (checked or not self._attempt.is_in_job)
        if is_wanted and self._model not in outermost.streamless_models:
            handled = sys.exception()
            try:
                return await streamed()
            except Exception as error:
                if not streams.is_unusable(error, handled):
                    raise
                if self._has_text:  # Watchers drop a turn's text when it starts again.
                    self._has_text, number = False, self._turns + 1
                    self._attempt.emit("turn_start", self._path.turn(number), turn=number, model=self._model)
                outermost.streamless_models.add(self._model, error)
        return await plain()

    @contextlib.contextmanager
    def on_behalf_of(self, calls: Iterable[Call]) -> Iterator[None]:
        """Say that running calls of the latest turn only wait for this block, which is outside their `execute`.

        A drain or a budget that holds back a step in the block then does not wait for those calls to end.
        """
        with contextlib.ExitStack() as stack:
            for call in calls:
                stack.enter_context(self._calls.scope(call).activity.enclosing())
            yield

    def asked_for(self, call_id: str) -> Call | None:
        """The call with this id in the latest turn, if there is one."""
        return self._calls.find(call_id)

    def adopt(self, calls: Iterable[Call]) -> None:
        """Before the first turn, register the calls that the supplied history has left open, as after a pause.

        They then count as the latest turn's. Give them in the same order in every attempt.
        """
        if self._turns:
            raise AgentError("Calls from a supplied history must be adopted before the first turn.")
        self._calls = self._calls.with_pending(Answer(payload=None, calls=list(calls)))

    def reopen(self, call_id: str) -> None:
        """Let a call of the latest turn run once more, as a new step, if its outcome was only a request to pause."""
        self._calls.reopen(call_id)

    def finished_calls(self) -> list[Call]:
        """The calls of the latest turn that have an outcome. They replay even if their tool is no longer offered."""
        return self._calls.finished()

    def tool_changes(self, offered: Collection[str]) -> tuple[list[str], list[str]]:
        """Given the names of today's tools, return those to add and those to hide while the latest turn is replayed.

        A tool to add is gone, but its calls have finished or were answered by a hook, so any stand-in will do. If the
        model called a tool that it was not offered, the changes restore the whole set of tools that the turn had.
        """
        return self._calls.tool_changes(offered)

    @property
    def position(self) -> str:
        """Identifies the latest turn. It changes if that turn is redone."""
        return self._calls.prefix

    def decision(self, hook: str, *about: object, before_turn: bool = False) -> DecisionPoint:
        """The next occasion, since the latest turn, on which `hook` decides `about` something.

        With `before_turn`, the hook can skip the next turn, and may do so until that turn has been answered.
        """
        key = digest([hook, *about], 8) if about else _key_of_hook(hook)
        self._decisions[key] += 1
        path = self._calls.prefix.note(f"hook-{key}-{self._decisions[key]}")
        return DecisionPoint(self._attempt, path, hook, may_prevent=before_turn and not self.has_later_turn)

    def before_call(self, call: Call, hook: str) -> DecisionPoint:
        """Where hooks decide whether a call of the latest turn runs. They may prevent it until it has finished."""
        return self._calls.decision(call, hook, before=True)

    def after_call(self, call: Call, hook: str) -> DecisionPoint:
        """Where hooks decide what the model is shown as the result of a call of the latest turn."""
        return self._calls.decision(call, hook, before=False)

    async def skipping(self, call: Call) -> None:
        """Await this where a recorded decision stands in for a tool, so that hooks run in their first order."""
        if path := self._calls.path_of(call):
            await context_raised.wait_for_turn(self._attempt, path)

    async def answered_by_hook(self, call: Call) -> None:
        """Say that a call of the latest turn has no outcome of its own. Do so in every attempt, after its hooks.

        If its tool raised, this records or restores what the tool and those hooks changed in the run's context.
        """
        if path := self._calls.path_of(call):
            await context_raised.keep_changes(self._attempt, path, call.name)

    def blame(self, error: BaseException) -> None:
        """Say that an exception arose in this conversation. If it is due to an answer, it is this branch's latest."""
        self._blamed_for = error

    def uses(self, name: str, tool: object) -> None:
        """Say what a call of `name` runs in this branch from now on: a `Tool`, or the function of an SDK's own tool.

        Call this before `call`. A replay then follows that tool's `on_replay`, and not that of another with its name.
        """
        self._attempt.context.in_use[self._path, name] = tool

    async def call(self, call: Call, execute: Execute, *, writes: Writes = True) -> Outcome:
        """Run a tool call of the latest turn: return its recorded outcome, or else that of `execute`, once durable.

        An exception from `execute` is not recorded. `writes=False` says that the call changes no file, so it need not
        wait for its turn at the run's folder. A list of paths names the files that it edits: unless `folder=` covers
        them, a retry stops if the edits are missing.
        """
        return await self._calls.run(call, execute, writes)

    async def step(self, call: Call, execute: Execute, *, writes: Writes = True) -> Outcome:
        """As `call`, for work that the SDK started itself, such as a function that makes the run's output.

        It is found by the latest turn, its name, its id, and how many such steps came before it in that turn.
        """
        calls = self._calls
        return await calls.run(calls.add(call), execute, writes)

    async def _ask(
        self,
        path: StepPath,
        generation: int,
        configuration: dict[str, Json],
        messages: str,
        ask: Callable[[], Awaitable[Answer]],
    ) -> Turn:
        attempt = self._attempt

        async def record() -> Turn:
            began, self._model, self._has_text = time.monotonic(), configuration["model"], False
            try:
                answer = await ask()
            except Exception as error:
                blame_provider(error)
                self.blame(error)
                raise
            if attempt.streaming and answer.text and not self._has_text:
                self.text(answer.text)
            attempt.paid += answer.tokens
            await live.charge(answer.tokens)
            turn = Turn(
                path=path,
                generation=generation,
                messages=messages,
                configuration=None if configuration == self._recorded_configuration else configuration,
                tokens=answer.tokens,
                ms=round((time.monotonic() - began) * 1000),
                payload=answer.payload,
                text=answer.text,
                calls=[[call.id, call.name, call.args] for call in answer.calls] or None,
            )
            return await attempt.write(turn)

        live = meter.LiveTurn(attempt.meters, configuration["model"], is_stored=attempt.journal is not None)
        try:
            await live.reserve(attempt.activity.at(path))
            if not attempt.options.durable:
                return await record()
            return await traced("model_turn", f"{attempt.run_id}/{path}.{generation}", record, _show)
        finally:
            live.release()

    @property
    def has_later_turn(self) -> bool:
        """Whether an earlier attempt recorded the next turn."""
        following = self._attempt.state.step(self._path.turn(self._turns + 1))
        return following.result is not None and following.generation >= self._generation

    @property
    def next_tools(self) -> Collection[str] | None:
        """The names of the tools that the next turn was offered, if that turn is sure to be replayed."""
        turn = self._attempt.state.step(self._path.turn(self._turns + 1)).result
        if not (isinstance(turn, Turn) and self.has_later_turn) or self._attempt.options.on_drift == "rerun":
            return None
        return list((turn.configuration or self._recorded_configuration)["tools"])

    def _may_be_another_callers(self) -> bool:
        """Whether only its position in a task or a tool call says that this run is the recorded one."""
        attempt = self._attempt
        return not (attempt.is_sub_agent or attempt.options.run_id or attempt.options._was_given("on_drift"))

    def _compare(self, recorded: Turn, configuration: dict[str, Json], messages: str) -> Drift | None:
        before = recorded.configuration or self._recorded_configuration
        changes = drift.changes(before, configuration)
        if recorded.messages != messages:
            changes.append("the new messages")
        if not changes:
            return None
        obstacle = None
        prefix, calls = recorded.path.in_generation(recorded.generation), enumerate(answer_from(recorded).calls, 1)
        unfinished = [call for number, call in calls if not is_settled(self._attempt, prefix, number)]
        if lost := drift.lost_tools(unfinished, before, configuration):
            obstacle = (
                f"That turn called `{'`, `'.join(lost)}`, which the agent no longer has or has switched off.",
                "That call has not finished. Put the tool back, or keep it switched on until the call has, even if the "
                'tool switches itself off. Or pass on_drift="rerun" to ask the model again.',
            )
        elif drift.other_params(before, configuration) and self._may_be_another_callers():
            obstacle = "The record may be another caller's.", FOR_ANOTHER_CALLER
        return Drift(path=recorded.path, changes=changes, affects=self._path, obstacle=obstacle)


@functools.cache
def _key_of_hook(hook: str) -> str:
    return digest([hook], 8)


def _show(turn: Turn) -> str:
    return dumps(encoding.to_record(turn).get("value", {}))


def scope_of(branch: Branch, call: Call) -> CallScope | None:
    return branch._calls.scope(call) if branch._turns or branch.asked_for(call.id) else None
