"""Records or replays one step of a pipeline, or one element of a fan-out.

A record is found by the step's name. A `Note` beside it lets a retry check that the step still does the same work.
"""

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

_NOTE = "asked"


@dataclass(frozen=True, kw_only=True)
class Note:
    """What a step was asked to do. It is recorded beside the step.

    Attributes:
        asked: A digest of the step's inputs and settings. A difference counts as drift.
        subject: A digest of the fan-out's element. A result that was recorded for other values is never replayed.
        target: Digests of the code that the step calls. Format 1 did not record this.
        settings: A digest of the step's settings alone.
        namesakes: How many steps of the pipeline have this step's name.
    """

    asked: str
    subject: str = ""
    target: Target | None = None
    settings: str = ""
    namesakes: int = 1

    @classmethod
    def from_json(cls, value: Json) -> "Note":
        if isinstance(value, list):  # Format 1.
            return cls(asked=value[0], subject=value[1])
        return cls(**value | {"target": Target.from_json(value["target"])})


def _note_entry(attempt: Attempt, path: StepPath) -> Value | None:
    entry = attempt.state.step(path.note(_NOTE)).result
    return entry if isinstance(entry, Value) and entry.generation >= attempt.generation else None


def _has_outcome(attempt: Attempt, path: StepPath, note: Value) -> bool:
    return attempt.state.step(path.in_generation(note.generation)).result is not None


def recorded_notes(attempt: Attempt) -> dict[StepPath, Note]:
    """The notes that this attempt can replay, by the paths of their steps."""
    paths = {entry.path.parent for entry in attempt.state.results() if entry.path == entry.path.parent.note(_NOTE)}
    return {path: Note.from_json(entry.value) for path in paths if (entry := _note_entry(attempt, path))}


def is_recorded(attempt: Attempt, path: StepPath) -> bool:
    """Whether the step at `path` has an outcome that this attempt can replay."""
    note = _note_entry(attempt, path)
    return note is not None and _has_outcome(attempt, path, note)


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
        attempt: The current attempt of the pipeline or the fan-out.
        path: The step's path, without a generation.
        call: What events and reports show of the step.
        describe: Makes the step's note, given the function that takes digests of values.
        execute: Does the work.
        repeatable: Whether `on_drift="rerun"` may rerun the step to get a secret or an iterator that its record lacks.
    """
    describe = functools.cache(describe)
    note_path, value = path.note(_NOTE), to_json(dataclasses.asdict(describe(values_digest)))

    def compare(entry: Value) -> Drift | None:
        before = Note.from_json(entry.value)
        now = describe(values_digest if before.target else format_1_digest)
        changes = (
            [] if (before.asked, before.subject) == (now.asked, now.subject) else ["the step's inputs or settings"]
        )
        other_work = _other_work(attempt, before, now)
        if _has_outcome(attempt, path, entry) and attempt.options.on_drift != "rerun":
            _check_same_work(attempt, path, before, now, other_work)
        changes += [other_work] if other_work and not changes else []
        return Drift(path=path, changes=changes, affects=path) if changes else None

    async def write_note(generation: int) -> Value:
        return await attempt.write(Value(path=note_path, generation=generation, value=value))

    step = Step(path=note_path, generation=attempt.generation, compare=compare, execute=write_note)
    entry, _ = await run_step(attempt, step)
    if entry.value != value and not _has_outcome(attempt, path, entry):  # It is about to run with what it has now.
        await write_note(entry.generation)
    outcome = await run_call(
        attempt, path.in_generation(entry.generation), call, execute, redo_if_incomplete=repeatable
    )
    if outcome.failed:  # A denial.
        raise ToolError(outcome.text)
    return outcome


def _other_work(attempt: Attempt, before: Note, now: Note) -> str | None:
    """Why the record may belong to another step, as the end of the sentence "It was recorded with ..."."""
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
            'on_drift="continue" if the recorded result does belong to it.',
        )
