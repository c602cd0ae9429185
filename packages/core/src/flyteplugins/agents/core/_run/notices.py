"""Warnings that tell users what a run's identity means for them, where it could surprise them."""

import functools
import shlex

from .._flyte.context import current_task
from .._text import logger, printable
from .attempt import Attempt
from .scope import current_call


async def explain_start(attempt: Attempt) -> None:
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
    if attempt.state.attempts or name in namespace.warned:
        return
    unfinished = await attempt.journal.unfinished(attempt.identity.origin)
    if left := [other for other in unfinished if other not in namespace.opened]:
        namespace.warned.add(name)
        logger.warning(
            "Starting %r afresh, although an earlier attempt left its run %s unfinished. The input must differ "
            "between attempts (a timestamp in it?). Keep the input the same, or pin the run with run_id=.",
            name,
            left[0],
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
