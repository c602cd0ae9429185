"""A call that raises has no record. If a hook answers in its place, its changes to a context get one of their own."""

from .._records.entries import CallFinished, Value
from .._records.paths import StepPath
from . import context_order, context_state
from .attempt import Attempt


async def wait_for_turn(attempt: Attempt, path: StepPath) -> None:
    """In a replay, hold a call that raised until those that ended before it are restored."""
    if isinstance(recorded := attempt.state.step(context_order.raised_note(path)).result, Value):
        context_order.note_reached(attempt, path)
        record = recorded.value
        await context_order.wait_for_turn(attempt, after=record.get("after", []), beside=record.get("beside", []))


async def keep_changes(attempt: Attempt, path: StepPath, tool: str) -> None:
    """Record what the call at `path` and its hooks have changed, if it raised in this attempt. Or else restore that."""
    if not attempt.context.trackers:
        return
    note = context_order.raised_note(path)
    recorded = attempt.state.step(note)
    context_order.note_reached(attempt, path)
    if path in attempt.context.raised:
        with context_state.changing(attempt, path, tool) as call:
            if call.on_replay == "rerun":  # A replay does not run it, so its changes have to be stored.
                call.on_replay = None
            record = await call.finish() or {}
        try:
            if "objects" in record or "after" in record or recorded.result:
                generation = recorded.generation + (recorded.result is not None)
                await attempt.write(Value(path=note, generation=generation, value=record))
        finally:
            context_order.note_return(attempt, path)
    elif isinstance(recorded.result, Value):
        entry = CallFinished(path=path, tool=tool, failed=True, context=recorded.result.value)
        try:
            await context_state.replay(attempt, entry, None)
        finally:
            attempt.context.answered.add(path)
            context_order.note_return(attempt, path)
