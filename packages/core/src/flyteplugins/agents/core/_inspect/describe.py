"""A recorded run's steps and costs, for `show` and for the report."""

import shlex
import time

from .._codec import Json
from .._journal import questions
from .._journal.choice import store_flag, store_or
from .._journal.protocol import Store
from .._records.entries import ApprovalRequested
from .._records.state import Ending, RunState
from .._report.timeline import Row, Timeline
from .._report.totals import Account, Totals, duration
from .._text import format_time
from .._usage import counts
from .bundle import read_family
from .ending import retry_command, what_failed
from .events import timeline_of
from .files import add_diffs
from .info import RunStatus
from .tree import RunTree, get_if_readable, will_resume

# What the attempts of a suspended run and of its nested runs end with. Nothing has gone wrong in them.
_SUSPENSIONS = ("RunSuspended", "CancelledError")


async def load_timeline(store: Store, tree: RunTree) -> Timeline:
    """Build a run's timeline, and add what its log cannot know: which runs are live, and which requests are open."""
    timeline = timeline_of(runs := await read_family(store, tree.state.id))
    await add_diffs(store, timeline, runs)
    if not timeline.run_id and (job := tree.state.job):  # No attempt has begun, so there is no event yet.
        timeline.run_id, timeline.sdk, timeline.attempts = tree.state.id, tree.state.sdk, 0
        timeline.root.title, timeline.root.start = job.function, tree.state.updated
    for _, row in timeline.rows():
        if row.status == "waiting":  # Until it turns out below that the run still has this request.
            row.status = "unfinished"
    for run in tree.members():
        if row_of_run := timeline.find(run.state.id):
            row_of_run.status = "" if run.status is RunStatus.FINISHED else run.status.value
            if tree.status in (RunStatus.WAITING, RunStatus.QUEUED) and row_of_run.note in _SUSPENSIONS:
                row_of_run.note = ""
        for request in run.state.questions.values():
            if not (isinstance(request, ApprovalRequested) and (asked := timeline.find(run.state.id, request.id))):
                continue
            if request in run.questions:
                asked.status = "waiting"
            elif answer := await questions.answer_to(store_or(request.store, store).records, request.id):
                asked.set_decision(answer)
            elif request.expires is not None and time.time() >= request.expires:
                asked.status = "expired"
    for run in tree.members():
        _mark_open_calls(timeline, run)
    return timeline


def _mark_open_calls(timeline: Timeline, run: RunTree) -> None:
    """In a log, a call that is executing or waiting looks the same as one that was interrupted."""
    for path in run.state.open_calls:
        if row := timeline.find(run.state.id, path):
            if row.is_waiting or any(question.path.parent == path for question in run.questions):
                row.status = "waiting"
            elif run.is_attempting and path in run.state.executing:
                row.status = "running"


async def describe(store: Store, tree: RunTree) -> dict[str, Json]:
    timeline = await load_timeline(store, tree)
    account = Account(timeline)
    return {
        "attempts": timeline.attempts,
        "total": _totals(account.total),
        "replayed": _totals(account.saved),
        "steps": [_step(depth, row) for depth, row in timeline.rows()],
        "resume": None if tree.state.has_ended or tree.live else await _how_to_resume(store, tree),
    }


def _totals(totals: Totals) -> Json:
    return vars(totals) | {"tokens": counts(totals.tokens), "price": totals.price}


def _step(depth: int, row: Row) -> Json:
    fields = {name: part for name, part in vars(row).items() if name != "children"}
    return fields | {"tokens": counts(row.tokens), "depth": depth, "duration": duration(row.seconds)}


async def _how_to_resume(store: Store, tree: RunTree) -> str | None:
    state = tree.state
    while state.origin and state.id != tree.outermost and state.parent:
        if (parent := await get_if_readable(store, state.parent[0])) is None:
            break
        if not will_resume(parent.state, state):
            return None
        state = parent.state
    if state.job:
        return _how_job_goes_on(store, state, tree.status if state is tree.state else None)
    if not state.origin:
        return f"Call it again with the same input and run_id={state.id!r}."
    if store.url:
        return "A retry of its Flyte task resumes it."
    name = state.first_attempt.task[0] if state.first_attempt and state.first_attempt.task else ""
    return f"Run the same task with the same inputs: flyte run --local --name {shlex.quote(name)} ..."


def _how_job_goes_on(store: Store, state: RunState, status: RunStatus | None) -> str:
    job, flag = state.job, store_flag(store)
    assert job is not None
    why = f"Its last attempt ended with {what_failed(state)} "
    if state.ending is Ending.RAISED and job.due is None:
        return f"{why}Queue it again with: {retry_command(store, state)}"
    if status is not RunStatus.QUEUED:
        return f"A worker that has the job `{job.name}` goes on with it as soon as it can."
    if state.ending is Ending.RAISED and job.due and job.due > time.time():
        return f"{why}A worker retries it at {format_time(job.due)}."
    return (
        f"It stays queued until a worker that has the job `{job.name}` is running and has room. To start one: "
        f"flyte agents work {job.name}{flag}"
    )
