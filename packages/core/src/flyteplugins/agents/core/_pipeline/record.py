"""A step of a pipeline or an element of a fan-out, which is found by its name."""

from .._errors import ToolError, drift_error
from .._records.entries import Value
from .._records.paths import StepPath
from .._run.attempt import Attempt
from .._run.call import Execute, run_call
from .._run.outcome import Outcome
from .._run.step import Drift, Step, run_step
from .._run.steps import Call
from .._text import printable


async def recorded(
    attempt: Attempt, path: StepPath, call: Call, asked: str, execute: Execute, *, subject: str = ""
) -> Outcome:
    """Return the recorded outcome of the step at `path`, or else that of `execute`.

    Args:
        attempt: The pipeline's.
        path: The step's, without a generation.
        call: What events and reports show of the step.
        asked: A digest of its inputs and settings, which shows drift.
        execute: Does the work.
        subject: A digest of what it works on. A result for another subject is never replayed.
    """
    note, digests = path.note("asked"), [asked, subject]

    def is_finished(entry: Value) -> bool:
        return attempt.state.step(path.in_generation(entry.generation)).result is not None

    def compare(entry: Value) -> Drift | None:
        if is_finished(entry) and entry.value[1] != subject and attempt.options.on_drift != "rerun":
            raise drift_error(
                printable(f"Run {attempt.run_id!r} has a result for {path}, but that element had other values."),
                'For other work, pass another name= or run_id=; to redo the element, on_drift="rerun".',
            )
        changes = ["the step's inputs or settings"]
        return None if entry.value == digests else Drift(path=path, changes=changes, affects=path)

    async def note_digests(generation: int) -> Value:
        return await attempt.write(Value(path=note, generation=generation, value=digests))

    step = Step(path=note, generation=attempt.generation, compare=compare, execute=note_digests)
    entry, _ = await run_step(attempt, step)
    if entry.value != digests and not is_finished(entry):  # It is about to run with what it has now.
        await note_digests(entry.generation)
    outcome = await run_call(attempt, path.in_generation(entry.generation), call, execute)
    if outcome.failed:  # A denial.
        raise ToolError(outcome.text)
    return outcome
