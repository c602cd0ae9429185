"""One call as a step: a tool's, a snippet's or a pipeline's."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from .._codec import TooBigError
from .._errors import JournalError, UnstorableResultError
from .._records.entries import CallFinished, CallStarted, Redo
from .._records.paths import StepPath
from . import context_order, context_state, files, moved
from .attempt import Attempt
from .failure import needs_new_action
from .outcome import Outcome, unstorable
from .results import outcome_from
from .scope import CallScope, entering
from .step import Step, run_step
from .steps import Call

Execute: TypeAlias = Callable[[], Awaitable[Outcome]]
# Whether a call may write to files, or else the files that it is known to edit.
Writes: TypeAlias = bool | Sequence[Path]


async def run_call(
    attempt: Attempt,
    path: StepPath,
    call: Call,
    execute: Execute,
    *,
    in_turn: bool = False,
    key_path: str = "",
    redo_if_incomplete: bool = False,
    writes: Writes = True,
) -> Outcome:
    """Return the outcome recorded at `path`, or else that of `execute`, once it is durable.

    `in_turn` says that a turn's record has the arguments already. For `key_path`, see `CallAddress`.
    With `redo_if_incomplete`, `on_drift="rerun"` repeats a call whose record lacks a part of its result.
    """
    live: Outcome | None = None

    async def run_live(generation: int) -> CallFinished:
        async def execute_and_keep() -> Outcome:
            nonlocal live
            is_captured = attempt.folder and writes is not False
            async with files.changing_files(attempt, path, generation) if is_captured else contextlib.nullcontext():
                live = await execute()
            return live

        context_state.check_may_repeat(attempt, path, call.name)
        moved.check_not_misdirected(attempt, call.name, call.args)
        if attempt.journal and not isinstance(writes, bool):
            await attempt.edits.watch(file for file in writes if not files.is_captured(attempt, file))
        args, unsafe = None if in_turn else call.args, sorted(attempt.unsafe_tools) or None
        await attempt.write(
            CallStarted(path=path, generation=generation, tool=call.name, unsafe_tools=unsafe, args=args)
        )
        work = _execute(attempt, CallScope.of(attempt, path, generation, key_path), call.name, execute_and_keep)
        # A hook stays in the SDK's task, since it may set context variables there.
        return await (attempt.running.run(work) if attempt.journal and not path.is_sdk_step else work)

    async def run_again() -> str | None:
        await files.before_live_step(attempt)
        scope = CallScope.of(attempt, path, entry.generation, key_path)
        with entering(scope), scope.activity.working():
            outcome = await execute()
        return outcome.text if outcome.failed else None

    await context_order.note_arrival(attempt, path)
    recorded = attempt.state.step(path).result
    redo = False
    if isinstance(recorded, CallFinished) and attempt.options.on_drift == "rerun":
        redo = recorded.unstorable or (redo_if_incomplete and "lacks" in (recorded.exact or {}))
    step = Step(
        path=path,
        generation=recorded.generation + 1 if recorded and redo else 0,
        action=f"`{call.name}` at {path}",
        announce=lambda replayed: attempt.emit("tool_start", path, replayed=replayed, tool=call.name, args=call.args),
        execute=run_live,
    )
    try:
        entry, replayed = await run_step(attempt, step)
        if entry.unstorable:
            raise UnstorableResultError(entry.result)
        if replayed:
            await context_state.replay(attempt, entry, run_again)
    finally:
        context_order.note_return(attempt, path)
    attempt.state.forget(path)
    attempt.returned |= entry.references or {}
    attempt.report(entry, replayed=replayed)
    return outcome_from(entry, replayed=replayed, live=live)


async def _execute(attempt: Attempt, scope: CallScope, tool: str, execute: Execute) -> CallFinished:
    address, totals, began = scope.address, scope.totals, time.monotonic()
    edits = changes = None

    def finished(outcome: Outcome, *, unstorable: bool = False) -> CallFinished:
        return CallFinished(
            path=address.path,
            generation=address.generation,
            tool=tool,
            failed=outcome.failed,
            media_type=outcome.media_type,
            unstorable=unstorable,
            references=totals.references or None,
            edits=edits,
            tokens=outcome.tokens + totals.tokens,
            ms=round((time.monotonic() - began) * 1000),
            result=outcome.value,
            extra=outcome.extra,
            exact=outcome._exact,
            context=changes,
        )

    try:
        with entering(scope), context_state.changing(attempt, address.path, tool) as changing:
            outcome = await changing.watch(execute)
            edits = await attempt.edits.changes() if attempt.edits.versions else None
            changes = await changing.finish()
        if totals.faults:  # The SDK's error handler has turned a nested run's fault into this tool's result.
            raise next(iter(totals.faults.values()))
    except UnstorableResultError as error:
        if error in totals.faults.values() or error is attempt.fault:
            raise
        entry = finished(Outcome(value=str(error), failed=True), unstorable=True)
    except Exception as error:
        if needs_new_action(error):
            await attempt.write(Redo(path=address.path, generation=address.generation + 1, started=True))
        raise
    else:
        attempt.paid += outcome.tokens
        entry = finished(outcome)
    attempt.paid += totals.paid
    try:
        return await attempt.write(entry)
    except JournalError as error:
        if not isinstance(error.__cause__, TooBigError):
            raise
        refusal = unstorable(f"The result of `{tool}` is {error.__cause__}", "Return it as a flyte.io.File.")
    return await attempt.write(finished(Outcome(value=str(refusal), failed=True), unstorable=True))
