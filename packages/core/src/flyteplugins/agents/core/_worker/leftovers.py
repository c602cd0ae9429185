"""The waits that an earlier attempt of a job opened, and that the latest one has not come back to."""

import contextlib
from collections.abc import Iterator

from .._errors import RunConflictError
from .._inspect.tree import RunTree, will_resume
from .._journal import questions
from .._journal.protocol import Store
from .._records.entries import Asked, AttemptEnded
from .._records.waits import Wait
from .._run.supervisor import RunSuspended
from .._text import logger, printable


async def settle(store: Store, tree: RunTree, reached: list[Wait]) -> list[Wait]:
    """Withdraw such questions and sleeps, so that nobody answers in vain. Return all the waits that wake the job.

    A withdrawn wait keeps its id, its deadline and any answer, and opens again if an attempt does come to it.
    """
    known = {wait.id for wait in reached}
    for run in _needed(tree):
        for asked in list(run.state.questions.values()):
            if isinstance(asked, Asked) and asked.id not in known:
                with contextlib.suppress(RunConflictError):  # A thread of the job still has it.
                    await _withdraw(store, run, asked)
                    known.add(asked.id)
    return reached + [wait for wait in tree.waits if wait.id not in known]


def _needed(tree: RunTree) -> Iterator[RunTree]:
    for child in tree.children:
        if will_resume(tree.state, child.state):
            yield child
            yield from _needed(child)


async def _withdraw(store: Store, run: RunTree, asked: Asked) -> None:
    async with store.open(run.state.id, run.state.origin) as log:
        if asked.id not in log.state.questions:
            return
        await log.append(AttemptEnded(error=RunSuspended.__name__, interrupted=True, withdraws=True))
    await questions.withdraw(store.records, [asked.id], keep_answers=True)
    if asked.prompt:
        logger.warning(
            "The job %r has not come back to its question %s, so that is withdrawn and any answer is unused. If the "
            "prompt differs between attempts (a timestamp in it?), keep it the same with a durable_step.",
            run.outermost,
            printable(repr(asked.prompt)),
        )
