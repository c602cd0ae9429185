"""Deleting runs from an object store, which takes many requests and may be killed between any two.

A plan is stored first, so that a later call can finish the job. Each run then gets a last object that says that it is
deleted, from which moment it counts as gone and no attempt can add to it.
"""

import json
import uuid
from collections.abc import Mapping, Sequence

from .._codec import dumps
from .._errors import RunConflictError, UnreadableRunError
from .._records.encoding import NewerFormatError
from .._records.state import RunState
from . import object_index
from .bucket import Bucket
from .lease import Lease, is_alive
from .log import Listing, state_from
from .object_folder import RunFolder, holding_claim, origin_of, seal
from .pool import for_each

_PLANS = "deletions"
_AT_ONCE = 8

# For each run, when it was last updated; or `None` if it is damaged. Runs in one group can be deleted side by side.
_Group = dict[str, float | None]


async def remove(bucket: Bucket, run_ids: Sequence[str]) -> None:
    if not run_ids:
        return
    updated: _Group = {}
    parents: dict[str, str] = {}
    for run_id in run_ids:
        state = await _idle_state(await RunFolder.listed(bucket, run_id))
        updated[run_id] = state.updated if state else None
        if state and state.parent:
            parents[run_id] = state.parent[0]
    # A run that outlived its parent would be replayed if the parent were started again, so the deepest go first.
    groups: dict[int, _Group] = {}
    for run_id, moment in updated.items():
        groups.setdefault(_depth(run_id, parents), {})[run_id] = moment
    name, plan = uuid.uuid4().hex, [groups[depth] for depth in sorted(groups, reverse=True)]
    await bucket.create(f"{_PLANS}/{name}", dumps(plan).encode())
    await _carry_out(bucket, name, plan)


async def finish_removals(bucket: Bucket) -> None:
    for name, content in (await bucket.read(_PLANS, await bucket.names(_PLANS))).items():
        await _carry_out(bucket, name, json.loads(content))


def _depth(run_id: str, parents: Mapping[str, str]) -> int:
    seen = {run_id}
    while run_id in parents and (run_id := parents[run_id]) not in seen:
        seen.add(run_id)
    return len(seen)


async def _carry_out(bucket: Bucket, name: str, plan: Sequence[_Group]) -> None:
    async def delete_run(planned: tuple[str, float | None]) -> None:
        run_id, updated = planned
        await _delete_run(await RunFolder.listed(bucket, run_id), updated)

    for group in plan:
        await for_each(group.items(), delete_run, at_once=_AT_ONCE)
    await bucket.delete(_PLANS, [name])


async def _delete_run(folder: RunFolder, updated: float | None) -> None:
    """Delete a run, unless an attempt has come to it since the plan was made."""
    if "deleted" in (head := await folder.last_head()):
        await folder.finish_deletion()
        return
    try:
        state = await _idle_state(folder)
    except (RunConflictError, UnreadableRunError):
        return
    if not folder.length or (state.updated if state else None) != updated:
        return
    if state:
        markers = object_index.Markers(folder.bucket, state.id, state.origin).every(Listing.of(state))
    else:
        markers = await object_index.markers_of(folder)
    lease = Lease(folder.bucket, folder.path)
    try:
        if await folder.create_after(head, seal({"deleted": markers, **lease.claim()})):
            await folder.refresh()
            await folder.remove_objects(markers)
    finally:
        await lease.release()


async def _idle_state(folder: RunFolder) -> RunState | None:
    """A run's state, or `None` if it is damaged or has no entry. Raises if it is live or in a newer format."""
    if state := state_from((await folder.last_head()).get("summary")):
        return state
    try:
        batches = await folder.batches()
        state = RunState.of(folder.run_id, origin_of(batches), await folder.entries(batches, results=False))
    except UnreadableRunError as error:
        if isinstance(error.__cause__, NewerFormatError):
            raise
        return None
    if (claim := holding_claim(batches)) and await is_alive(folder.bucket, folder.path, claim):
        raise RunConflictError(f"Run {folder.run_id!r} is running, so nothing was deleted.")
    return state if state.length else None
