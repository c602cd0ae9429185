"""Tools that must not be repeated blindly."""

from dataclasses import replace

from .._codec import Json
from .._errors import ConfigError, OutcomeUnknownError
from .._journal import questions
from .._journal.choice import store_flag
from .._journal.protocol import Store
from .._journal.task_records import Permit
from .._records.entries import UnsafeResolved, UnsafeStarted
from .._records.paths import StepPath
from .._records.state import Start
from .._text import format_time, printable
from . import posting, waiting
from .attempt import Attempt
from .outcome import Outcome
from .scope import CallScope


async def begin(
    call: CallScope, use: int, tool: str, args: Json, *, in_pod: bool, is_lost: bool = False
) -> Outcome | Permit | None:
    """Record that the tool is about to act. If an earlier attempt got this far, an operator says what became of it.

    Returns the outcome that the operator supplied, or else the tool may go ahead. A task that runs `in_pod` gets a
    permit, which is the same in every attempt. `is_lost` says that it has been used, with no outcome to show.
    """
    if (attempt := call.attempt) is None:
        raise ConfigError(
            f"`{tool}` is not retry-safe, which a call inside a task cannot record. Give it to run_agent."
        )
    path = _path(call, use, tool)
    earlier = attempt.state.step(path).result
    if earlier is None and (start := _start_as_retry_safe(attempt, call.address.path, tool)):
        earlier = UnsafeStarted(path=path, time=start.time, id=questions.new_id(), tool=tool, args=args)
    if isinstance(earlier, UnsafeStarted):
        if in_pod and earlier.child and not is_lost:
            return _permit(attempt, earlier.id)[1]
        earlier = await _resolution(attempt, earlier, args)
    if isinstance(earlier, UnsafeResolved) and not earlier.retry:
        return Outcome(value=earlier.result)
    started = UnsafeStarted(path=path, id=questions.new_id(), tool=tool, args=args, store=attempt.shared_url)
    if not in_pod:
        await attempt.write(started)
        return None
    store, permit = _permit(attempt, started.id)
    await permit.grant(store.records)
    await attempt.write(replace(started, child=permit.id))
    return permit


def _permit(attempt: Attempt, id: str) -> tuple[Store, Permit]:
    store = attempt.journal or attempt.stores.of_flyte_run
    assert store.url
    return store, Permit(store.url, attempt.run_id, id)


async def settled_earlier(call: CallScope, use: int, tool: str) -> Outcome | None:
    """The result that an operator gave a call whose tool has been marked retry-safe since."""
    earlier = call.attempt and call.attempt.state.step(_path(call, use, tool)).result
    if call.attempt and isinstance(earlier, UnsafeStarted):
        earlier = await _given_resolution(call.attempt, earlier)
    return Outcome(value=earlier.result) if isinstance(earlier, UnsafeResolved) and not earlier.retry else None


def _path(call: CallScope, use: int, tool: str) -> StepPath:
    return call.address.path.note(f"act-{tool}-{use}")


def _start_as_retry_safe(attempt: Attempt, path: StepPath, tool: str) -> Start | None:
    """An interrupted start of this call from before the tool was marked, in which it may have acted unrecorded."""
    earlier = attempt.state.starts.get(path, [])[:-1] if tool in attempt.unsafe_tools else []
    return next((start for start in earlier if tool not in start.unsafe_tools and not start.waiting), None)


async def _given_resolution(attempt: Attempt, started: UnsafeStarted) -> UnsafeResolved | None:
    answer = await questions.answer_to(attempt.stores.shared.records, started.id)
    if not answer:
        return None
    return await attempt.write(UnsafeResolved(path=started.path, id=started.id, tool=started.tool, **answer))


async def _resolution(attempt: Attempt, started: UnsafeStarted, args: Json) -> UnsafeResolved:
    store = attempt.stores.shared
    if resolution := await _given_resolution(attempt, started):
        return resolution
    # With no action to wait for, the log shows every reader that only an operator can settle this.
    question = replace(started, child=None, args=args, store=attempt.shared_url)
    if attempt.state.questions.get(question.id) != question:
        question = await attempt.write(question)
    await posting.publish(attempt, question)
    if attempt.is_in_job:
        async with waiting.suspendable(attempt, question, at_once=True):
            await waiting.first(attempt, None, questions.wait_for_answer(store, question.id))
        return await _resolution(attempt, question, args)
    raise OutcomeUnknownError(
        printable(f"`{started.tool}` ({started.path.parent} of run {attempt.run_id!r}) was interrupted, and is not ")
        + f"retry-safe. It started at {format_time(started.time)}.\nCheck whether it took effect, then: "
        f"flyte agents resolve {started.id}{store_flag(store)} --result '\"done\"'  (or --retry)"
    )
