"""A run together with the runs that it started. This is the one place that decides a run's status."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from .._errors import NotFoundError, UnreadableRunError
from .._journal import questions
from .._journal.choice import store_or
from .._journal.protocol import FoundRun, Store
from .._records.entries import ApprovalRequested, Asked, Question, UnsafeStarted
from .._records.job import JobState
from .._records.state import DURABLE_STEP, Ending, RunState
from .._records.waits import Wait, as_wait, expiry_of, oldest_first, to_datetime
from .._report.prices import cost_of
from .._run.budget import Budget
from .._run.supervisor import RunSuspended
from .._text import logger, printable
from .._usage import NO_TOKENS, Tokens, Usage, counts
from .info import RunInfo, RunStatus

_CONCURRENT_READS = 16


@dataclass
class RunTree:
    """A run, with the runs that it started.

    Attributes:
        live: Whether a live process has claimed the run.
        outermost: The id of the outermost run around it in the same store, or its own id.
        questions: The run's own questions that somebody still has to answer.
    """

    state: RunState
    live: bool
    outermost: str
    questions: list[Question] = field(default_factory=list)
    children: list["RunTree"] = field(default_factory=list)

    def members(self) -> Iterator["RunTree"]:
        """Yield this run and all its descendants, each after its parent."""
        yield self
        for child in self.children:
            yield from child.members()

    @property
    def status(self) -> RunStatus:
        if self.state.finished:
            return RunStatus.FINISHED
        if self.state.cancelled:
            return RunStatus.CANCELLED
        if self.state.job and not self.is_attempting:
            return self._status_between_attempts(self.state.job)
        if self._is_blocked and not (self.is_attempting and self._has_work):
            return RunStatus.WAITING
        if self.is_attempting:
            return RunStatus.RUNNING
        return RunStatus.FAILED if self.state.ending is Ending.RAISED else RunStatus.UNFINISHED

    @property
    def is_due(self) -> bool:
        """Whether this is a job that should have an attempt now."""
        if (job := self.state.job) is None or self.status is not RunStatus.QUEUED:
            return False
        return bool(self.state.ending is None or job.waits or job.time_has_come)

    def _status_between_attempts(self, job: JobState) -> RunStatus:
        if self.state.ending is None:  # Its process has died.
            return RunStatus.WAITING if self.needs_only_answers else RunStatus.QUEUED
        if self.state.ending is Ending.RAISED and job.due is None:
            return RunStatus.FAILED
        is_answered = not {wait.id for wait in self.waits}.issuperset(job.waits)
        return RunStatus.WAITING if job.waits and not (job.time_has_come or is_answered) else RunStatus.QUEUED

    @property
    def needs_only_answers(self) -> bool:
        """Whether the run waits, and has nothing unfinished beside its waits."""
        children = [child for child in self._awaited_children if not child.state.has_ended]
        blocked = [question.path for question in self.questions] + [child.state.parent_call for child in children]
        calls = (call for call, is_current in self.state.open_calls.items() if is_current)
        return (
            bool(blocked)
            and all(child.needs_only_answers for child in children)
            and all(any(map(call.contains, blocked)) for call in calls)
        )

    @property
    def waits(self) -> list[Wait]:
        """The open waits of this run and of all its descendants, oldest first."""
        waits = [as_wait(question, run.state, self.outermost) for run in self.members() for question in run.questions]
        return oldest_first(waits)

    @property
    def _is_blocked(self) -> bool:
        """Whether the run needs an answer before it can finish."""
        return bool(self.questions) or any(child._is_blocked for child in self._awaited_children)

    @property
    def is_attempting(self) -> bool:
        return self.live and self.state.ending is None

    @property
    def _awaited_children(self) -> list["RunTree"]:
        return [child for child in self.children if will_resume(self.state, child.state)]

    @property
    def _has_work(self) -> bool:
        """Whether something is executing beside the calls that wait."""
        children = [(child.state, child.status) for child in self._awaited_children]
        # A `durable_step` counts as part of the call that started it, since it may be waiting for a sub-agent.
        if any(status is RunStatus.RUNNING and not _is_step_in_call(child) for child, status in children):
            return True
        blocked = [question.path for question in self.questions]
        blocked += [child.parent_call for child, status in children if status is RunStatus.WAITING]
        return any(not any(map(call.contains, blocked)) for call in self.state.executing)

    @property
    def _tokens(self) -> Tokens:
        """The tokens of the whole tree. A finished call's record already includes the runs that it started."""
        calls = self.state.open_calls
        uncounted = (child for child in self.children if not (path := child.state.parent_call) or path in calls)
        return sum((child._tokens for child in uncounted), self.state.tokens)

    def info(self) -> RunInfo:
        state = self.state
        attempt = state.last_attempt if state.job else state.first_attempt  # A job has a Flyte run for each wake.
        costs = [cost_of(member.state.spend, member.state.started) for member in self.members()]
        return RunInfo(
            id=state.id,
            status=self.status,
            agent=state.agent,
            sdk=state.sdk,
            labels=dict(state.labels),
            started=to_datetime(state.started),
            updated=to_datetime(max(member.state.updated for member in self.members())),
            usage=Usage(**counts(self._tokens), paid=NO_TOKENS),
            cost=None if None in costs else sum(cost or 0.0 for cost in costs),
            output=state.output,
            error=None if state.finished or state.error == RunSuspended.__name__ else state.error,
            waits=self.waits,
            parent=state.parent[0] if state.parent and self.outermost != state.id else None,
            flyte_run=attempt.task[0] if attempt and attempt.task else None,
            budget=Budget(**state.job.budget) if state.job and state.job.budget else None,
        )


def will_resume(parent: RunState, child: RunState) -> bool:
    """Return whether the parent still needs the child, so that its next attempt would resume the child."""
    path = child.parent_call
    return not parent.has_ended and (not path or parent.open_calls.get(path, False))


def _is_step_in_call(state: RunState) -> bool:
    return bool(state.parent_call and state.first_attempt and state.first_attempt.sdk == DURABLE_STEP)


async def load_tree(store: Store, run_id: str, *, summary: bool = False) -> RunTree:
    """Load a run and its descendants. Raises `NotFoundError`.

    With `summary`, a run that has ended is read from the index, which is faster than reading its log.
    """
    found = await get_run(store, run_id, summary=summary)
    outermost, abandoned = await locate(store, found.state)
    return await _load_descendants(store, found, outermost, {run_id}, summary=summary, abandoned=abandoned)


async def load_own_tree(store: Store, state: RunState) -> RunTree:
    """The tree of an outermost run whose log the caller holds, as it would be with nobody holding it."""
    found = FoundRun(state, False, await store.children(state.id))
    return await _load_descendants(store, found, state.id, {state.id}, summary=True, abandoned=False)


def not_found(store: Store, run_id: str) -> NotFoundError:
    return NotFoundError(f"No run in {store.location} has the id {run_id!r}. See: flyte agents list")


async def locate(store: Store, state: RunState) -> tuple[str, bool]:
    """Return the id of the outermost run around a run, and whether the run is abandoned.

    A run is abandoned if the runs around it have gone on without it, so that no attempt will resume it.
    """
    seen, abandoned, depends = {state.id}, False, True
    while state.parent and state.parent[0] not in seen and (parent := await get_if_readable(store, state.parent[0])):
        depends = depends and bool(state.origin)  # A run with a `run_id` can be resumed by itself.
        abandoned |= depends and not will_resume(parent.state, state)
        seen.add((state := parent.state).id)
    return state.id, abandoned


async def get_run(store: Store, run_id: str, *, summary: bool = True) -> FoundRun:
    """Like `Store.get`, but raise `NotFoundError` if no run has this id."""
    if (found := await store.get(run_id, summary=summary)) is None:
        raise not_found(store, run_id)
    return found


async def is_stored(store: Store, run_id: str) -> bool:
    """Whether a run has this id, even if it is damaged."""
    try:
        return await store.get(run_id, summary=True) is not None
    except UnreadableRunError:
        return True


async def get_if_readable(store: Store, run_id: str, *, summary: bool = True) -> FoundRun | None:
    """Like `Store.get`, but warn and return `None` for a damaged run, so that it does not hide the others."""
    try:
        return await store.get(run_id, summary=summary)
    except UnreadableRunError as error:
        warn_unreadable(error)
        return None


def warn_unreadable(error: UnreadableRunError) -> None:
    logger.warning("A run is left out. %s", printable(str(error)))


async def _load_descendants(
    store: Store, found: FoundRun, outermost: str, seen: set[str], *, summary: bool, abandoned: bool
) -> RunTree:
    tree = RunTree(found.state, found.live, outermost, [] if abandoned else await open_questions(store, found))
    ids = [run_id for run_id in found.children if run_id not in seen]
    seen.update(ids)

    async def load(run_id: str) -> RunTree | None:
        if (child := await get_if_readable(store, run_id, summary=summary)) is None:
            return None
        left_behind = bool(child.state.origin) and (abandoned or not will_resume(found.state, child.state))
        return await _load_descendants(store, child, outermost, seen, summary=summary, abandoned=left_behind)

    for start in range(0, len(ids), _CONCURRENT_READS):
        tree.children += filter(None, await asyncio.gather(*map(load, ids[start : start + _CONCURRENT_READS])))
    return tree


def is_running(found: FoundRun, call: UnsafeStarted) -> bool:
    """Whether the attempt that started an unsafe call still holds the run."""
    return found.is_attempting and found.state.is_acting(call)


async def open_questions(store: Store, found: FoundRun) -> list[Question]:
    """Return the questions in a run's log that somebody still has to answer."""
    state, waiting = found.state, list[Question]()
    for question in state.questions.values():
        records = store_or(question.store, store).records
        if (expires := expiry_of(question)) is not None and time.time() >= expires:
            continue
        if isinstance(question, ApprovalRequested | Asked):
            if isinstance(question, ApprovalRequested) and question.by_callback and not found.is_attempting:
                continue
        elif is_running(found, question):
            continue
        elif question.child or question.args is None:  # Format 1 has the arguments only in the posted copy.
            if posted := await questions.posted(records, question.id):
                question = replace(question, args=posted["args"])
            elif question.child:  # A retry can wait for the call's Flyte action, so nobody needs to answer.
                continue
        if await questions.answer_to(records, question.id) is None:
            waiting.append(question)
    return waiting
