"""A run with those that it started, and the status that follows from their states."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from .._errors import NotFoundError, UnreadableRunError
from .._journal import questions
from .._journal.choice import store_or
from .._journal.protocol import FoundRun, Store
from .._records.entries import ApprovalRequested, Question
from .._records.paths import StepPath
from .._records.state import Ending, RunState
from .._report.totals import cost_of
from .._text import logger, printable
from .._usage import NO_TOKENS, Tokens, Usage, counts
from .info import RunInfo, RunStatus, Wait, to_datetime

_AT_ONCE = 16


@dataclass
class RunTree:
    """A run, with the runs that it started.

    Attributes:
        live: An attempt holds the run.
        asking: The run's own questions that are waiting for an answer.
        outermost: The id of the outermost run around it in the same store, or its own.
    """

    state: RunState
    live: bool
    outermost: str
    asking: list[Question] = field(default_factory=list)
    children: list["RunTree"] = field(default_factory=list)

    def members(self) -> Iterator["RunTree"]:
        """This run and all below it, each after its parent."""
        yield self
        for child in self.children:
            yield from child.members()

    @property
    def status(self) -> RunStatus:
        if self.state.finished:
            return RunStatus.FINISHED
        if self.waits and not (self._is_attempting and self._has_work):
            return RunStatus.WAITING
        if self._is_attempting:
            return RunStatus.RUNNING
        return RunStatus.FAILED if self.state.ending is Ending.RAISED else RunStatus.UNFINISHED

    @property
    def waits(self) -> list[Wait]:
        own = [as_wait(question, self.state, self.outermost) for question in self.asking]
        nested = [wait for child in self._awaited_children for wait in child.waits]
        return sorted([*own, *nested], key=lambda wait: (wait.since, wait.id))

    @property
    def _is_attempting(self) -> bool:
        return self.live and self.state.ending is None

    @property
    def _awaited_children(self) -> list["RunTree"]:
        return [child for child in self.children if awaits(self.state, child.state)]

    @property
    def _has_work(self) -> bool:
        """Whether something is executing beside the calls that wait."""
        children = [(_call_of(child.state), child.status) for child in self._awaited_children]
        if any(status is RunStatus.RUNNING for _, status in children):
            return True
        blocked = [question.path for question in self.asking]
        blocked += [path for path, status in children if status is RunStatus.WAITING]
        return any(not any(map(call.contains, blocked)) for call in self.state.executing)

    @property
    def _tokens(self) -> Tokens:
        """A finished call's record includes what the runs within it used."""
        calls = self.state.open_calls
        uncounted = (child for child in self.children if not (path := _call_of(child.state)) or path in calls)
        return sum((child._tokens for child in uncounted), self.state.tokens)

    def info(self) -> RunInfo:
        state, first = self.state, self.state.first_attempt
        costs = [cost_of(member.state.spend, member.state.started) for member in self.members()]
        return RunInfo(
            id=state.id,
            status=self.status,
            agent=first.agent if first else "",
            sdk=first.sdk if first else "",
            labels=dict(state.labels),
            started=to_datetime(state.started),
            updated=to_datetime(max(member.state.updated for member in self.members())),
            usage=Usage(**counts(self._tokens), paid=NO_TOKENS),
            cost=None if None in costs else sum(cost or 0.0 for cost in costs),
            output=state.output,
            error=None if state.finished else state.error,
            waits=self.waits,
            parent=state.parent[0] if state.parent and self.outermost != state.id else None,
            flyte_run=first.task[0] if first and first.task else None,
        )


def awaits(parent: RunState, child: RunState) -> bool:
    """Whether an attempt of the parent will come back to the child."""
    path = _call_of(child)
    return not parent.finished and (not path or parent.open_calls.get(path, False))


def _call_of(child: RunState) -> StepPath:
    return child.parent[1] if child.parent else StepPath()


def as_wait(question: Question, state: RunState, outermost: str) -> Wait:
    expires = question.expires if isinstance(question, ApprovalRequested) else None
    return Wait(
        id=question.id,
        kind="approval" if isinstance(question, ApprovalRequested) else "outcome",
        run_id=outermost,
        tool=question.tool,
        args=question.args,
        since=to_datetime(question.time),
        until=None if expires is None else to_datetime(expires),
        asked_by=state.id,
        agent=state.first_attempt.agent if state.first_attempt else "",
        path=str(question.path.parent),
    )


async def load_tree(store: Store, run_id: str, *, summary: bool = False) -> RunTree:
    """Raises `NotFoundError`. With `summary`, a run that has ended is read from the index."""
    if (found := await store.get(run_id, summary=summary)) is None:
        raise not_found(store, run_id)
    outermost, abandoned = await locate(store, found.state)
    return await _grow(store, found, outermost, {run_id}, summary=summary, abandoned=abandoned)


def not_found(store: Store, run_id: str) -> NotFoundError:
    return NotFoundError(f"No run in {store.location} has the id {run_id!r}. See: flyte agents list")


async def locate(store: Store, state: RunState) -> tuple[str, bool]:
    """The id of the outermost run around a run, and whether the runs around it have gone on without it."""
    seen, abandoned, depends = {state.id}, False, True
    while state.parent and state.parent[0] not in seen and (parent := await readable(store, state.parent[0])):
        depends = depends and bool(state.origin)  # A run with a `run_id` can be resumed by itself.
        abandoned |= depends and not awaits(parent.state, state)
        seen.add((state := parent.state).id)
    return state.id, abandoned


async def readable(store: Store, run_id: str, *, summary: bool = True) -> FoundRun | None:
    """As `Store.get`, but a run that cannot be read is only warned about, so that it does not hide the others."""
    try:
        return await store.get(run_id, summary=summary)
    except UnreadableRunError as error:
        warn_unreadable(error)
        return None


def warn_unreadable(error: UnreadableRunError) -> None:
    logger.warning("A run is left out. %s", printable(str(error)))


async def _grow(
    store: Store, found: FoundRun, outermost: str, seen: set[str], *, summary: bool, abandoned: bool
) -> RunTree:
    tree = RunTree(found.state, found.live, outermost, [] if abandoned else await open_questions(store, found))
    ids = [run_id for run_id in found.children if run_id not in seen]
    seen.update(ids)

    async def load(run_id: str) -> RunTree | None:
        child = await readable(store, run_id, summary=summary)
        return await _grow(store, child, outermost, seen, summary=summary, abandoned=abandoned) if child else None

    for start in range(0, len(ids), _AT_ONCE):
        tree.children += filter(None, await asyncio.gather(*map(load, ids[start : start + _AT_ONCE])))
    return tree


async def open_questions(store: Store, found: FoundRun) -> list[Question]:
    """The questions in a run's log that somebody still has to answer."""
    state, waiting = found.state, list[Question]()
    attempting = found.live and state.ending is None
    for question in state.questions.values():
        records = store_or(question.store, store).records
        if isinstance(question, ApprovalRequested):
            expired = question.expires is not None and time.time() >= question.expires
            if expired or (question.by_callback and not attempting):
                continue
        elif attempting and state.is_acting(question):
            continue
        elif question.child or question.args is None:  # Format 1 said the rest only in the posted question.
            if posted := await questions.posted(records, question.id):
                question = replace(question, args=posted["args"])
            elif question.child:  # A retry can wait for that action.
                continue
        if await questions.answer_to(records, question.id) is None:
            waiting.append(question)
    return waiting
