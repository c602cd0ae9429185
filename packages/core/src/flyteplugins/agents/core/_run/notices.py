"""Warnings that tell users what a run's identity means for them, where it could surprise them."""

import contextlib
import functools
import shlex

from .._errors import JournalError
from .._flyte.context import current_task
from .._journal.protocol import Store
from .._text import logger, printable
from .attempt import Attempt
from .identity import USE_A_SECRET, Caller
from .scope import current_call


async def explain_start(attempt: Attempt, caller: Caller) -> None:
    name, namespace, task = attempt.name, attempt.identity.namespace, current_task()
    if attempt.journal is None:
        if attempt.options.durable:
            warn_unstored()
        return
    if attempt.state.finished:
        logger.warning("Run %r of %r has already finished: replaying its recorded steps.", attempt.run_id, name)
    if namespace is None:
        return
    if task and task.unnamed and not current_call.get():
        _explain_resume(task.run_name)
    # Once is enough, since the earlier runs that this attempt has not come to only get fewer.
    if not attempt.state.attempts and name not in namespace.started_afresh:
        namespace.started_afresh.add(name)
        earlier = await attempt.journal.with_origin(attempt.identity.origin)
        if left := [other for other in earlier if other not in namespace.opened]:
            await _warn_afresh(attempt.journal, caller, left[0])


async def _warn_afresh(journal: Store, caller: Caller, left: str) -> None:
    start = None
    with contextlib.suppress(JournalError):  # A damaged run must not stop another.
        async with journal.connected():
            start = found.state.first_attempt if (found := await journal.get(left, summary=True)) else None
    if start and (change := caller.tool_context_change(start)):
        cause = f"That run has {change}. {USE_A_SECRET}"
    else:
        cause = "If this is the same work, its input differs between attempts (a timestamp in it?)."
    logger.warning(
        "Starting %r afresh, although an earlier attempt left its run %s, which this one has not replayed. %s "
        "Keep the input the same, or pin the run with run_id=.",
        caller.name,
        left,
        cause,
    )


@functools.cache
def warn_unstored() -> None:
    logger.warning(
        "Steps are not being stored, because this code runs outside a Flyte task and has no run_id=. "
        "Pass run_id= to make the run resumable, or durable=False to silence this."
    )


@functools.lru_cache(maxsize=64)
def _explain_resume(run_name: str) -> None:
    logger.warning(
        "If this run is interrupted, resume it with the same task and inputs: flyte run --local --name %s ... "
        "(in Python: flyte.with_runcontext(name=...)).",
        printable(shlex.quote(run_name)),
    )
