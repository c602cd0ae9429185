"""A step of a pipeline or an element of a fan-out, which is found by its name and checked against its target."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from .._codec import Json, to_json
from .._digests import Digest, format_1_digest, values_digest
from .._errors import ToolError, drift_error
from .._records.entries import Value
from .._records.paths import StepPath
from .._run.attempt import Attempt
from .._run.call import Execute, run_call
from .._run.outcome import Outcome
from .._run.step import Drift, Step, run_step
from .._run.steps import Call
from .._text import printable
from .target import Target


@dataclass(frozen=True, kw_only=True)
class Note:
    """What a step was asked to do. It is recorded beside the step.

    Attributes:
        asked: A digest of its inputs and settings, which shows drift.
        subject: A digest of the element that it works on. A result for another is never replayed.
        target: What it calls. Format 1 did not record this.
        settings: A digest of its settings alone.
        namesakes: How many steps of the pipeline have its name.
    """

    asked: str
    subject: str = ""
    target: Target | None = None
    settings: str = ""
    namesakes: int = 1

    @classmethod
    def at(cls, attempt: Attempt, path: StepPath) -> "Note | None":
        entry = attempt.state.step(path.note("asked")).result
        if isinstance(entry, Value) and entry.generation >= attempt.generation:
            return cls.from_json(entry.value)
        return None

    @classmethod
    def from_json(cls, value: Json) -> "Note":
        if isinstance(value, list):  # Format 1.
            return cls(asked=value[0], subject=value[1])
        return cls(**value | {"target": Target.from_json(value["target"])})


def is_recorded(attempt: Attempt, path: StepPath) -> bool:
    """Whether the step at `path` has an outcome that this attempt can replay."""
    note = attempt.state.step(path.note("asked")).result
    if not isinstance(note, Value) or note.generation < attempt.generation:
        return False
    return attempt.state.step(path.in_generation(note.generation)).result is not None


async def recorded(
    attempt: Attempt,
    path: StepPath,
    call: Call,
    describe: Callable[[Digest], Note],
    execute: Execute,
    *,
    repeatable: bool,
) -> Outcome:
    """Return the recorded outcome of the step at `path`, or else that of `execute`.

    Args:
        attempt: The pipeline's.
        path: The step's, without a generation.
        call: What events and reports show of the step.
        describe: Makes the step's note, given the function that takes digests of values.
        execute: Does the work.
        repeatable: `on_drift="rerun"` may run it again for a secret or an iterator that its record lacks.
    """
    describe = functools.cache(describe)
    note_path, value = path.note("asked"), to_json(dataclasses.asdict(describe(values_digest)))

    def is_finished(entry: Value) -> bool:
        return attempt.state.step(path.in_generation(entry.generation)).result is not None

    def compare(entry: Value) -> Drift | None:
        before = Note.from_json(entry.value)
        now = describe(values_digest if before.target else format_1_digest)
        changes = (
            [] if (before.asked, before.subject) == (now.asked, now.subject) else ["the step's inputs or settings"]
        )
        other_work = _other_work(attempt, before, now)
        if is_finished(entry) and attempt.options.on_drift != "rerun":
            _check_same_work(attempt, path, before, now, other_work)
        changes += [other_work] if other_work and not changes else []
        return Drift(path=path, changes=changes, affects=path) if changes else None

    async def write_note(generation: int) -> Value:
        return await attempt.write(Value(path=note_path, generation=generation, value=value))

    step = Step(path=note_path, generation=attempt.generation, compare=compare, execute=write_note)
    entry, _ = await run_step(attempt, step)
    if entry.value != value and not is_finished(entry):  # It is about to run with what it has now.
        await write_note(entry.generation)
    outcome = await run_call(
        attempt, path.in_generation(entry.generation), call, execute, redo_if_incomplete=repeatable
    )
    if outcome.failed:  # A denial.
        raise ToolError(outcome.text)
    return outcome


def _other_work(attempt: Attempt, before: Note, now: Note) -> str | None:
    """Why the record may be of another step than this one, in words that follow "with"."""
    assert now.target is not None
    if before.target is None:
        ambiguous = now.namesakes > 1 and before.asked != now.asked
        return "other inputs or settings, and another step has its name" if ambiguous else None
    if difference := before.target.difference(now.target, by_captured=attempt.options.run_id is None):
        return difference
    same = (before.target, before.asked) == (now.target, now.asked)
    return None if same or before.namesakes == now.namesakes else "another number of steps that have its name"


def _check_same_work(attempt: Attempt, path: StepPath, before: Note, now: Note, other_work: str | None) -> None:
    if before.subject != now.subject:
        raise drift_error(
            printable(f"Run {attempt.run_id!r} has a result for {path}, but that element had other values."),
            'For other work, pass another name= or run_id=; to redo the element, on_drift="rerun".',
        )
    if other_work and not attempt.options._accepts_drift:
        raise drift_error(
            printable(f"Run {attempt.run_id!r} has a result for {path}, but it was recorded with {other_work}."),
            'For other work, use another name or run_id=. Pass on_drift="rerun" to run this step, or '
            'on_drift="continue" if the result is its own.',
        )
