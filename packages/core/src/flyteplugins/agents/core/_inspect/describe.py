"""A run's steps and costs as plain data."""

import shlex

from .._codec import Json
from .._journal.protocol import Store
from .._report.timeline import Row
from .._report.totals import Account, Totals, duration
from .._usage import counts
from .bundle import read_family
from .events import timeline_of
from .info import RunStatus
from .tree import RunTree, readable


async def describe(store: Store, tree: RunTree) -> dict[str, Json]:
    timeline = timeline_of(await read_family(store, tree.state.id))
    account = Account(timeline)
    return {
        "attempts": timeline.attempts,
        "total": _totals(account.total),
        "replayed": _totals(account.saved),
        "steps": [_step(depth, row) for depth, row in timeline.rows()],
        "resume": None if tree.status is RunStatus.FINISHED or tree.live else await _how_to_resume(store, tree),
    }


def _totals(totals: Totals) -> Json:
    return vars(totals) | {"tokens": counts(totals.tokens), "price": totals.price}


def _step(depth: int, row: Row) -> Json:
    fields = {name: part for name, part in vars(row).items() if name != "children"}
    return fields | {"tokens": counts(row.tokens), "depth": depth, "duration": duration(row.seconds)}


async def _how_to_resume(store: Store, tree: RunTree) -> str:
    state = tree.state
    while state.origin and state.id != tree.outermost and state.parent:
        if (parent := await readable(store, state.parent[0])) is None:
            break
        state = parent.state
    if not state.origin:
        return f"Call it again with the same input and run_id={state.id!r}."
    if store.url:
        return "A retry of its Flyte task resumes it."
    name = state.first_attempt.task[0] if state.first_attempt and state.first_attempt.task else ""
    return f"Run the same task with the same inputs: flyte run --local --name {shlex.quote(name)} ..."
