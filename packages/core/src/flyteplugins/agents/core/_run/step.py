"""The one routine that every step goes through: look it up, compare it, and replay it or run and record it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from .._codec import Json
from .._errors import drift_error
from .._records.entries import CallFinished, Drifted, StepResult, Value
from .._records.paths import ROOT, VALUE, StepPath
from .._records.state import PIPELINE, RecordedStep
from .._text import logger, printable
from . import files
from .attempt import Attempt

E = TypeVar("E", bound=StepResult)

_CANCELLATION_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class Drift:
    """How a step differs from its record.

    Attributes:
        path: The step, as users know it.
        changes: What differs, in words.
        affects: The part of the run that redoing the step does again. A change is reported once for each such part.
        obstacle: Why the record cannot be used even with `on_drift="continue"`, and what to do instead.
    """

    path: StepPath
    changes: list[str]
    affects: StepPath = ROOT
    obstacle: tuple[str, str] | None = None

    def redoes(self, path: StepPath) -> bool:
        """Whether `on_drift="rerun"` makes the step at `path`, which has no generations, out of date."""
        if (first := self.path.turn_number) is None:
            return self.affects.without_generations().contains(path)
        return (path.turn_within(self.affects) or 0) >= first


@dataclass(frozen=True, kw_only=True)
class Step(Generic[E]):
    """A piece of work that is done once in a run.

    Attributes:
        execute: Does the work in the given generation, and returns its entry once that is durable.
        generation: A record of a lower generation is out of date.
        action: What the step does, for messages. It is `None` for a step that only reads or notes something.
        compare: Tells how the step differs from its record, if it does.
        announce: Is told whether the step will be replayed, as soon as that is known.
    """

    path: StepPath
    execute: Callable[[int], Awaitable[E]]
    generation: int = 0
    action: str | None = None
    compare: Callable[[E], Drift | None] | None = None
    announce: Callable[[bool], None] | None = None


async def run_step(attempt: Attempt, step: Step[E]) -> tuple[E, bool]:
    """Return the step's entry, and whether it was replayed. An exception from `execute` is not recorded."""
    attempt.check()
    recorded = attempt.state.step(step.path)
    generation = max(recorded.generation, step.generation)
    entry = cast("E | None", recorded.result if recorded.generation == generation else None)
    if entry and step.compare and (drift := step.compare(entry)) and not await should_replay(attempt, drift):
        entry, generation = None, attempt.state.newest_generation + 1
        await files.before_redo(attempt, drift.redoes)
    if step.announce:
        step.announce(entry is not None)
    if entry is not None:
        if attempt.folder:
            await files.after_replay(attempt, step.path, entry.generation)
        return entry, True
    if not step.action:
        return await step.execute(generation), False
    check_may_act(attempt, step.action)
    await _check_not_finished(attempt, step.path, recorded)
    await files.before_live_step(attempt)
    # A run of one step is its own place, so that the step's wait is below it.
    activity = attempt.activity.at("" if step.path == VALUE else step.path)
    await activity.admit()
    with activity.working():
        entry = await step.execute(generation)
    activity.supervisor.steps += 1
    return entry, False


async def record_once(
    attempt: Attempt, path: StepPath, read: Callable[[], Awaitable[Json]], *, generation: int = 0
) -> Json:
    """What `read` returned the first time that any attempt came to this path."""

    async def execute(generation: int) -> Value:
        return await attempt.write(Value(path=path, generation=generation, value=await read()))

    entry, _ = await run_step(attempt, Step(path=path, execute=execute, generation=generation))
    return entry.value


def check_may_act(attempt: Attempt, action: str) -> None:
    """Raise unless the attempt may do something live. A rule that can stop a run between two steps belongs here."""
    if replay := attempt.stores.replay:
        error = drift_error(printable(f"Run {attempt.run_id!r} goes beyond its record, to {action}."), "")
        replay.differences.append(error)
        raise error


async def _check_not_finished(attempt: Attempt, path: StepPath, recorded: RecordedStep) -> None:
    """Keep a finished run from taking a live step. A pipeline may be given more to do, and a call may raise again."""
    state, raised = attempt.state, recorded.started and recorded.generation > 0
    if not state.finished or attempt.options.on_drift == "rerun" or raised:
        return
    if state.last_attempt and state.last_attempt.sdk == PIPELINE:
        return
    if recorded.started or path.is_in_named_branch:
        # The run may have finished without this step because the SDK cancelled it, as it is about to do again.
        await asyncio.sleep(_CANCELLATION_SECONDS)
    raise drift_error(
        printable(f"Run {attempt.run_id!r} has finished, but today's code would take it on to {path}."),
        'Undo the change to get its recorded answer, use a new run_id=, or pass on_drift="rerun" to let it go on.',
    )


async def should_replay(attempt: Attempt, drift: Drift) -> bool:
    """Apply the run's `on_drift` policy."""
    policy, changes = attempt.options.on_drift, {(drift.affects, change) for change in drift.changes}
    summary = printable(
        f"Run {attempt.run_id!r} differs from its record at {drift.path or 'its start'}: {', '.join(drift.changes)}."
    )
    if is_news := policy != "continue" or not attempt.drift_reported >= changes:
        attempt.drift_reported |= changes
        attempt.report(await attempt.write(Drifted(path=drift.path, changes=drift.changes, policy=policy)))
    if policy == "rerun":
        calls = (entry for entry in attempt.state.results() if isinstance(entry, CallFinished))
        tools = sorted({call.tool for call in calls if drift.affects.contains(call.path.without_generations())})
        again = f" These tools have finished and may run again: {', '.join(tools)}." if tools else ""
        logger.warning("%s Going on live from there.%s", summary, printable(again))
        return False
    if drift.obstacle:
        raise drift_error(f"{summary} {printable(drift.obstacle[0])}", drift.obstacle[1])
    if policy == "raise":
        advice = 'Undo the change, or pass on_drift="continue" to keep the recorded steps, or "rerun" to redo them.'
        raise drift_error(summary, advice)
    if is_news:
        logger.warning("%s The recorded steps are kept; the change applies from the first new one.", summary)
    return True
