"""The tool calls of one turn."""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from .._codec import digest
from .._errors import AgentError
from .._records.entries import CallFinished
from .._records.paths import StepPath
from .attempt import Attempt
from .call import Execute, Writes, run_call
from .decision import DecisionPoint
from .outcome import Outcome
from .scope import CallScope
from .steps import Answer, Call


class TurnCalls:
    """Gives each call of a turn its path, by its position, and knows what became of it.

    Args:
        attempt: The run's.
        turn: The turn's path.
        generation: The turn's generation.
        answer: What the model answered.
        offered: The names of the tools that it was offered.
        spare_keys: The `keys` of the failed calls that this branch has taken back. An equal call takes its key out.
    """

    def __init__(
        self,
        attempt: Attempt,
        turn: StepPath,
        generation: int,
        answer: Answer,
        offered: Collection[str],
        spare_keys: list[list[str]],
    ) -> None:
        self.turn = turn
        self.prefix = turn.in_generation(generation)
        self.replayed = answer.replayed
        self.empty = not (answer.text or answer.calls)
        self.malformed = any(isinstance(call.args, str) for call in answer.calls)
        self._attempt = attempt
        self._generation = generation
        self._offered = offered
        self._calls = list(answer.calls)
        self._asked = len(answer.calls)
        self._added: Counter[str] = Counter()
        self._paths = [self.prefix.call(number) for number in range(1, self._asked + 1)]
        self._key_paths = {path: _take_key(spare_keys, call) for path, call in self._in_turn()}
        self._taken: set[int] = set()
        self._running: set[asyncio.Future[None]] = set()
        # Whether each call that has an outcome failed.
        recorded = ((path, attempt.state.step(path).result) for path in self._paths)
        self._ended = {path: entry.failed for path, entry in recorded if isinstance(entry, CallFinished)}

    def _in_turn(self) -> Iterator[tuple[StepPath, Call]]:
        return zip(self._paths[: self._asked], self._calls, strict=False)

    def finished(self) -> list[Call]:
        return [call for path, call in self._in_turn() if path in self._ended]

    def path_of(self, call: Call) -> StepPath | None:
        """The path of a call that the model asked for, unless it cannot be told from another."""
        found = [i for i, asked in enumerate(self._calls[: self._asked]) if asked.id == call.id]
        if len(found) > 1:
            found = [i for i in found if self._calls[i] == call]
        return self._paths[found[0]] if len(found) == 1 else None

    def decision(self, call: Call, hook: str, *, before: bool) -> DecisionPoint:
        """Where hooks decide about a call, `before` it or after. Calls that cannot be told apart have no record."""
        if (path := self.path_of(call)) is None:
            return DecisionPoint(self._attempt, None, hook)
        note = self.prefix.note(f"{'before' if before else 'after'}-{path.name}")
        if not before:
            return DecisionPoint(self._attempt, note, hook)
        return DecisionPoint(
            self._attempt, note, hook, may_prevent=path not in self._ended, has_happened=lambda: path in self._ended
        )

    def tool_changes(self, offered: Collection[str]) -> tuple[list[str], list[str]]:
        if not self.replayed:
            return [], []
        asked = enumerate(self._calls[: self._asked], 1)
        settled = {call.name for number, call in asked if is_settled(self._attempt, self.prefix, number)}
        if {call.name for _, call in self._in_turn()} <= (known := settled.union(self._offered)):
            return sorted(settled.difference(offered)), []
        # The SDK may answer a call of an unknown tool with a list of all the tools, so every one of them counts.
        return sorted(known.difference(offered)), sorted(set(offered) - known)

    def failed(self) -> list[StepPath]:
        return [path for path, failed in self._ended.items() if failed]

    def interrupted(self) -> list[StepPath]:
        """The calls that have started and have no outcome."""
        return [path for path in self._paths[: self._asked] if self._attempt.state.step(path).started]

    def names_unknown_tool(self) -> bool:
        """Whether the model made up a tool, and the SDK gave that call no result."""
        begun = {*self._ended, *self.interrupted()}
        return any(path not in begun and call.name not in self._offered for path, call in self._in_turn())

    def has_invalid_call(self) -> bool:
        """Whether a call names no tool on offer, or has arguments that are not a JSON object."""
        return any(call.name not in self._offered or not isinstance(call.args, dict) for _, call in self._in_turn())

    def keys(self) -> list[list[str]]:
        """The calls that may have acted, in the form of `Redo.keys`."""
        begun = {*self._ended, *self.interrupted()}
        return [[_key(call), self._key_paths[path] or path] for path, call in self._in_turn() if path in begun]

    def find(self, call_id: str) -> Call | None:
        return next((call for call in self._calls if call.id == call_id), None)

    def scope(self, call: Call) -> CallScope:
        """A scope with the path of a call that has not begun."""
        return CallScope.of(self._attempt, self._paths[[asked.id for asked in self._calls].index(call.id)])

    def add(self, call: Call) -> Call:
        """Register a call that the SDK started itself. Return it with an id that no other call has."""
        key = digest([call.name, call.id], 8)
        self._added[key] += 1
        self._paths.append(self.prefix.sdk_step(key, self._added[key]))
        self._calls.append(replace(call, id=self._paths[-1]))
        return self._calls[-1]

    def with_pending(self, answer: Answer) -> "TurnCalls":
        """Return the calls before the first turn, with those that an answer in the supplied history has left open."""
        calls = TurnCalls(self._attempt, self.turn, self._generation, answer, self._offered, [])
        calls._added = self._added
        return calls

    def reopen(self, call_id: str) -> None:
        """Give a call that has an outcome a new path, for another execution."""
        for index, (path, call) in enumerate(self._in_turn()):
            if call.id == call_id and index in self._taken and path in self._ended:
                self._taken.remove(index)
                self._paths[index] = again = path.again()
                self._key_paths[again] = ""
                if isinstance(entry := self._attempt.state.step(again).result, CallFinished):
                    self._ended[again] = entry.failed

    async def run(self, call: Call, execute: Execute, writes: Writes = True) -> Outcome:
        running = asyncio.get_running_loop().create_future()
        self._running.add(running)
        try:
            try:
                return await self._run(call, execute, writes)
            finally:
                self._running.remove(running)
                running.set_result(None)
        except Exception as error:
            self._attempt.notice(error)
            # An SDK answers an exception by cancelling the other calls, whose work would then be done twice.
            if self._running:
                await asyncio.wait(self._running)
            raise

    async def _run(self, call: Call, execute: Execute, writes: Writes) -> Outcome:
        self._attempt.check()
        index = self._take(call)
        path = self._paths[index]
        asked = index < self._asked and self.turn.turn_number != 0 and path == self.prefix.call(index + 1)
        key_path = self._key_paths.get(path, "")
        try:
            outcome = await run_call(
                self._attempt, path, call, execute, in_turn=asked, key_path=key_path, writes=writes
            )
        except BaseException:
            self._taken.remove(index)
            raise
        self._ended[path] = outcome.failed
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


def is_settled(attempt: Attempt, turn: StepPath, number: int) -> bool:
    """Whether a replay can do without the tool of a turn's call: the call has finished, or a hook answered it."""
    if isinstance(attempt.state.step(turn.call(number)).result, CallFinished):
        return True
    decision = DecisionPoint(attempt, _before_call(turn, number), "").recorded
    return decision is not None and not decision.goes_on


def _before_call(turn: StepPath, number: int) -> StepPath:
    return turn.note(f"before-call-{number}")


def _key(call: Call) -> str:
    return digest([call.name, call.args])


def _take_key(spare_keys: list[list[str]], call: Call) -> str:
    found = next((spare for spare in spare_keys if spare[0] == _key(call)), None)
    if found is None:
        return ""
    spare_keys[:] = [spare for spare in spare_keys if spare != found]
    return found[1]
