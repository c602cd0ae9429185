"""One call as a step: a tool's, a snippet's or a pipeline's."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeAlias

from .._codec import TooBigError
from .._errors import JournalError, UnstorableResultError
from .._journal.protocol import Entry
from . import history
from .attempt import Attempt
from .outcome import Outcome, unstorable
from .replay import refuse_live
from .scope import current_call, holding
from .steps import Call

Execute: TypeAlias = Callable[[], Awaitable[Outcome]]


async def run_call(attempt: Attempt, path: str, call: Call, execute: Execute, *, in_turn: bool = False) -> Outcome:
    """The outcome recorded at `path`, or else that of `execute`, once that is durable.

    `in_turn` says that a turn's record has the arguments already.
    """
    attempt.check()
    step = attempt.recorder.history.step(path)
    entry, generation = step.result, step.generation
    if entry and entry.data.get("unstorable") and attempt.options.on_drift == "rerun":
        entry, generation = None, generation + 1
    replayed = entry is not None
    attempt.emit("tool_start", path, replayed=replayed, tool=call.name, args=call.args)
    if entry is None:
        refuse_live(attempt.run_id, f"`{call.name}` at {path}")
        args = None if in_turn else call.args
        start = Entry(kind="start", path=path, generation=generation, data={"tool": call.name}, value=args)
        await attempt.recorder.write(start)
        entry = await _execute(attempt, path, generation, call, execute)
    outcome = history.outcome_from(entry, replayed=replayed)
    if entry.data.get("unstorable"):
        raise UnstorableResultError(outcome.value)
    attempt.recorder.history.forget(path)
    attempt.returned |= entry.data.get("references", {})
    kind, told = outcome._as_event()
    attempt.emit(kind, path, replayed=replayed, tool=call.name, seconds=history.seconds_of(entry), **told)
    return outcome


async def _execute(attempt: Attempt, path: str, generation: int, call: Call, execute: Execute) -> Entry:
    scope, recorder, began = attempt.scope(path, generation), attempt.recorder, time.monotonic()
    try:
        with holding(current_call, scope):
            outcome = await execute()
        if scope.faults:  # The SDK's error handler has dressed a nested run's fault up as this tool's result.
            raise next(iter(scope.faults.values()))
    except UnstorableResultError as error:
        if error in scope.faults.values() or error is attempt.stopped_by:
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
    try:
        return await recorder.write(history.timed(entry, began))
    except JournalError as error:
        if not isinstance(error.__cause__, TooBigError):
            raise
        refusal = unstorable(f"The result of `{call.name}` is {error.__cause__}", "Return it as a flyte.io.File.")
    return await recorder.write(history.unstorable_entry(path, generation, call.name, scope.totals()[0], str(refusal)))
