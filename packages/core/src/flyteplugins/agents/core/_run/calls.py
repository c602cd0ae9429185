"""The tool calls of one turn."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from .._codec import digest
from .._errors import AgentError, UnstorableResultError, find_fault
from .._journal.protocol import Entry
from . import history
from .attempt import Attempt
from .outcome import Outcome
from .scope import CallScope, current_call, holding
from .steps import Call

Execute: TypeAlias = Callable[[], Awaitable[Outcome]]


class TurnCalls:
    def __init__(self, attempt: Attempt, turn: str, generation: int, calls: Sequence[Call]) -> None:
        self.turn = turn
        self._attempt = attempt
        self._calls = list(calls)
        self._asked = len(calls)
        self._added: Counter[str] = Counter()
        # The turn's generation is in its calls' paths, so a turn that is redone has none of the old outcomes.
        self._prefix = prefix = f"{turn}.{generation}" if generation else turn
        self._paths = [f"{prefix}/call-{number}" for number in range(1, len(calls) + 1)]
        self._taken: set[int] = set()
        self._running: set[asyncio.Future[None]] = set()
        steps = map(attempt.recorder.history.step, self._paths)
        self.started = any(step.started or step.result for step in steps)

    def find(self, call_id: str) -> Call | None:
        return next((call for call in self._calls if call.id == call_id), None)

    def scope(self, call: Call) -> CallScope:
        """A scope with the path of a call that has not begun."""
        return self._attempt.scope(self._paths[[asked.id for asked in self._calls].index(call.id)])

    def add(self, call: Call) -> Call:
        """Make room for a call that the model did not ask for. Gives it an id that no other has."""
        key = digest([call.name, call.id], 8)
        self._added[key] += 1
        self._paths.append(f"{self._prefix}/step-{key}-{self._added[key]}")
        self._calls.append(replace(call, id=self._paths[-1]))
        return self._calls[-1]

    async def run(self, call: Call, execute: Execute) -> Outcome:
        running = asyncio.get_running_loop().create_future()
        self._running.add(running)
        try:
            try:
                return await self._run(call, execute)
            finally:
                self._running.remove(running)
                running.set_result(None)
        except Exception as error:
            if fault := find_fault(error):
                self._attempt.stop(fault)
            # An SDK answers an exception by cancelling the other calls, whose work would then be done twice.
            if self._running:
                await asyncio.wait(self._running)
            raise

    async def _run(self, call: Call, execute: Execute) -> Outcome:
        attempt = self._attempt
        attempt.check()
        index = self._take(call)
        path = self._paths[index]
        step = attempt.recorder.history.step(path)
        entry, generation = step.result, step.generation
        if entry and entry.data.get("unstorable") and attempt.options.on_drift == "rerun":
            entry, generation = None, generation + 1
        replayed = entry is not None
        attempt.emit("tool_start", path, replayed=replayed, tool=call.name, args=call.args)
        self.started |= index < self._asked and not replayed
        try:
            entry = entry or await self._execute(path, generation, call, execute)
        except BaseException:
            self._taken.remove(index)
            raise
        outcome = history.outcome_from(entry, replayed=replayed)
        if entry.data.get("unstorable"):
            raise UnstorableResultError(outcome.value)
        attempt.recorder.history.forget(path)
        attempt.returned |= entry.data.get("references", {})
        if outcome.failed:
            attempt.emit("tool_error", path, replayed=replayed, tool=call.name, error=outcome.text)
        else:
            result = outcome.text if outcome.media_type else outcome.value
            attempt.emit("tool_end", path, replayed=replayed, tool=call.name, result=result)
        return outcome

    def _take(self, call: Call) -> int:
        """A call's index in the turn. Some providers repeat ids or have none, so name and arguments count too."""
        free = [i for i, asked in enumerate(self._calls) if i not in self._taken and asked.id == call.id]
        if not free:
            raise AgentError(
                f"The SDK called {call.name!r} (id {call.id!r}), which the model did not ask for in {self.turn} of "
                f"run {self._attempt.run_id!r}. Such a call cannot be recorded."
            )
        index = max(free, key=lambda i: (self._calls[i].name == call.name, self._calls[i].args == call.args))
        self._taken.add(index)
        return index

    async def _execute(self, path: str, generation: int, call: Call, execute: Execute) -> Entry:
        attempt, recorder = self._attempt, self._attempt.recorder
        scope = attempt.scope(path, generation)
        await recorder.write(Entry(kind="start", path=path, generation=generation, data={"tool": call.name}))
        try:
            with holding(current_call, scope):
                outcome = await execute()
            if scope.faults:  # The SDK's error handler has dressed a nested run's fault up as this tool's result.
                raise next(iter(scope.faults.values()))
        except UnstorableResultError as error:
            if error in scope.faults.values():
                raise
            entry = history.unstorable_entry(path, generation, call.name, scope.totals()[0], str(error))
        except Exception:
            if scope.failed_tasks:  # Flyte would hand the same failure to any retry in the same group.
                await recorder.write(Entry(kind="redo", path=path, generation=generation + 1, data={"started": True}))
            raise
        else:
            attempt.paid += outcome.tokens
            outcome = replace(outcome, tokens=outcome.tokens + scope.totals()[0])
            entry = history.outcome_entry(path, generation, call.name, outcome, scope.references)
        attempt.paid += scope.totals()[1]
        return await recorder.write(entry)
