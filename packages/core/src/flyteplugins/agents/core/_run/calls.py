"""The tool calls of one turn."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .._codec import digest
from .._errors import AgentError
from .._records.paths import StepPath
from .attempt import Attempt
from .call import Execute, run_call
from .outcome import Outcome
from .scope import CallScope
from .steps import Call


class TurnCalls:
    """Gives each call its path, by its position in the turn. `started` says that one of them has ever run."""

    def __init__(self, attempt: Attempt, turn: StepPath, generation: int, calls: Sequence[Call]) -> None:
        self.turn = turn
        self._attempt = attempt
        self._calls = list(calls)
        self._asked = len(calls)
        self._added: Counter[str] = Counter()
        self._prefix = turn.in_generation(generation)
        self._paths = [self._prefix.call(number) for number in range(1, len(calls) + 1)]
        self._taken: set[int] = set()
        self._running: set[asyncio.Future[None]] = set()
        self.started = any(step.started or step.result for step in map(attempt.state.step, self._paths))

    def find(self, call_id: str) -> Call | None:
        return next((call for call in self._calls if call.id == call_id), None)

    def scope(self, call: Call) -> CallScope:
        """A scope with the path of a call that has not begun."""
        return CallScope.of(self._attempt, self._paths[[asked.id for asked in self._calls].index(call.id)])

    def add(self, call: Call) -> Call:
        """Register a call that the SDK started itself. Return it with an id that no other call has."""
        key = digest([call.name, call.id], 8)
        self._added[key] += 1
        self._paths.append(self._prefix.child(f"step-{key}-{self._added[key]}"))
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
            self._attempt.notice(error)
            # An SDK answers an exception by cancelling the other calls, whose work would then be done twice.
            if self._running:
                await asyncio.wait(self._running)
            raise

    async def _run(self, call: Call, execute: Execute) -> Outcome:
        self._attempt.check()
        index = self._take(call)
        path, asked = self._paths[index], index < self._asked
        self.started |= asked and self._attempt.state.step(path).result is None
        try:
            return await run_call(self._attempt, path, call, execute, in_turn=asked)
        except BaseException:
            self._taken.remove(index)
            raise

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
