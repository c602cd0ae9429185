"""A step that no model asked for, found by its name."""

from urllib.parse import quote

from .._codec import digest
from .._errors import DriftError, ToolError
from .._journal.protocol import Entry
from .._run.call import Execute, run_call
from .._run.history import calls_prefix
from .._run.outcome import Outcome
from .._run.run import Run
from .._run.steps import Call
from .._text import logger, printable

_LONGEST = 80


def segment(name: str) -> str:
    """A name as one part of a path."""
    safe = quote(name, safe=":", errors="backslashreplace").replace(".", "%2E")
    return safe if len(safe) <= _LONGEST else f"{safe[: _LONGEST - 20]}~{digest(name, 16)}"


async def recorded(run: Run, place: str, call: Call, asked: str, execute: Execute, *, subject: str = "") -> Outcome:
    """The outcome of the step at `place`. `asked` is a digest of its inputs and settings, which shows drift.

    `subject` is a digest of what it works on. A result for another subject never stands.
    """
    attempt, marker, digests = run._attempt, f"{place}/$asked", [asked, subject]
    attempt.check()
    history = attempt.recorder.history
    entry, generation, marked = history.step(marker).result, run._generation, False
    if entry and entry.generation >= generation:
        generation, marked = entry.generation, entry.value == digests
        finished = history.step(calls_prefix(place, generation)).result is not None
        if finished and entry.value[1] != subject and run.options.on_drift != "rerun":
            raise DriftError(
                printable(f"Run {run.id!r} has a result for {place}, but that element had other values. For other ")
                + 'work, pass another name= or run_id=; to redo the element, on_drift="rerun".'
            )
        if not marked and await _stands(run, place):
            marked = finished
        elif not marked:
            generation = history.next_generation()
    if not marked:
        await attempt.recorder.write(Entry(kind="value", path=marker, generation=generation, value=digests))
    outcome = await run_call(attempt, calls_prefix(place, generation), call, execute)
    if outcome.failed:  # A denial.
        raise ToolError(outcome.text)
    return outcome


async def _stands(run: Run, place: str) -> bool:
    policy, summary = run.options.on_drift, printable(f"Run {run.id!r} differs from its record at {place}")
    await run._attempt.drifted(place, ["the step's inputs or settings"])
    if policy == "raise":
        raise DriftError(
            f'{summary}: its inputs or settings. Undo the change, or pass on_drift="continue" to keep what was '
            'recorded, or "rerun" to redo the step.'
        )
    effect = "Redoing that step, finished tools included." if policy == "rerun" else "What was recorded stands."
    logger.warning("%s: its inputs or settings. %s", summary, effect)
    return policy != "rerun"
