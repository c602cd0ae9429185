"""Deletes runs and conversations, with everything that the store keeps for them.

That takes several writes. So what has to be cleaned up is stored first, and the next deletion finishes a killed one.
"""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import Iterable, Sequence

from .._codec import Json
from .._errors import RunConflictError, UnreadableRunError
from .._journal import cancellations, chunks, conversations, launches, questions, queue, task_records, watchers
from .._journal.choice import store_or
from .._journal.protocol import FoundRun, Store, read_folder
from .._records.encoding import NewerFormatError
from .._records.entries import AttemptEnded, Cancelled, Captured, MemoryRead, Question, Queued
from . import listing
from .tree import is_stored

_CLEAN_UPS = "clean-ups"
_SECONDS_TO_LET_GO = 5
_RETRY_SECONDS = 0.05


async def delete_runs(store: Store, run_ids: Sequence[str], *, missing_ok: bool = False) -> None:
    """Delete these runs and their descendants. If one is running, raise `RunConflictError` and delete nothing."""
    finished = await finish_killed_deletions(store)
    run_ids = [one for one in run_ids if one not in finished and (not missing_ok or await is_stored(store, one))]
    deadline = time.monotonic() + _SECONDS_TO_LET_GO
    while run_ids:
        members = await _members(store, run_ids)
        try:
            if store.url and await _cancel_jobs(store, run_ids, members):
                members = await _members(store, run_ids)
            await _delete(store, run_ids, members)
        except RunConflictError:
            # A run that is between attempts is held only for a moment, as when a worker looks at it.
            await refuse_running(store, members)
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        # An attempt may have come between our reading the runs and their removal.
        late = [child for member in members for child in await store.children(member)]
        run_ids = [run_id for run_id in dict.fromkeys([*run_ids, *late]) if await is_stored(store, run_id)]
        for run_id in run_ids:
            if time.monotonic() > deadline or await _is_running(store, run_id):
                raise RunConflictError(f"Run {run_id!r} started while it was being deleted. Stop it, and try again.")


async def delete_idle_runs(store: Store, run_ids: Sequence[str]) -> None:
    """Delete runs that the caller has just found idle, with their descendants. This neither waits nor tries again."""
    await _delete(store, run_ids, await _members(store, run_ids))


async def _cancel_jobs(store: Store, run_ids: Sequence[str], members: Sequence[str]) -> bool:
    """Cancel the unfinished jobs among these runs, all or none, and return whether there were any.

    An object store removes a job's nested runs before the job. A worker that took it up in between would repeat them.
    """
    found = [await _get_unless_damaged(store, run_id) for run_id in run_ids]
    if not (jobs := [one.state for one in found if one and one.state.job and not one.state.has_ended]):
        return False
    await refuse_running(store, members)
    async with contextlib.AsyncExitStack() as stack:
        for log in [await stack.enter_async_context(store.open(job.id, job.origin)) for job in jobs]:
            if log.state.length and not log.state.has_ended:
                await log.append(Cancelled(by=questions.operator(), reason="it is being deleted"))
    return True


async def _members(store: Store, run_ids: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([member for run_id in run_ids for member in await listing.family_ids(store, run_id)]))


async def _delete(store: Store, run_ids: Sequence[str], members: list[str]) -> None:
    belongings = {member: found for member in members if (found := await _belongings(store, member))}
    name = uuid.uuid4().hex
    clean_up = {"runs": run_ids, "members": members, "belongings": belongings, "conversations": []}
    await store.records.create(_CLEAN_UPS, name, clean_up)
    try:
        await store.remove(members)
    except RunConflictError:
        await store.records.delete(_CLEAN_UPS, [name])
        raise
    await _clean_up(store, name, clean_up)


async def refuse_running(store: Store, run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        if await _is_running(store, run_id):
            raise RunConflictError(f"Run {run_id!r} is running, so nothing was deleted. Wait for it, or cancel it.")


async def _is_running(store: Store, run_id: str) -> bool:
    found = await _get_unless_damaged(store, run_id)
    return bool(found and found.is_attempting and not found.state.has_ended)


async def _get_unless_damaged(store: Store, run_id: str) -> FoundRun | None:
    """Return `None` for a damaged run, and log no warning, since such a run can be deleted too."""
    with contextlib.suppress(UnreadableRunError):
        return await store.get(run_id, summary=True)
    return None


async def delete_conversation(store: Store, key: str) -> int:
    name, clean_up = uuid.uuid4().hex, {"runs": [], "belongings": {}, "conversations": [conversations.folder_of(key)]}
    if not await store.records.names(conversations.folder_of(key)):
        return 0
    await store.records.create(_CLEAN_UPS, name, clean_up)
    count = await conversations.delete(store, key)
    await _clean_up(store, name, clean_up)
    return count


async def finish_killed_deletions(store: Store) -> list[str]:
    """Finish the deletions that were killed. Return the ids that they were given, if those runs are now gone."""
    await store.finish_removals()
    run_ids: list[str] = []
    for name, clean_up in (await read_folder(store.records, _CLEAN_UPS)).items():
        run_ids += [run_id for run_id in clean_up["runs"] if not await is_stored(store, run_id)]
        await _clean_up(store, name, clean_up)
    return list(dict.fromkeys(run_ids))


async def _belongings(store: Store, run_id: str) -> Json:
    """The questions that a run posted, the conversations that it read, and whether it is a job or has files."""
    try:
        entries = (await store.read(run_id)).entries
    except UnreadableRunError as error:
        if _is_newer(error):
            raise
        # Its log cannot tell us what it asked, so search the posted questions.
        posted = await questions.unanswered(store.records)
        asked = [[None, one["id"]] for one in posted if one["run"] == run_id]
        return {"asked": asked, "read": [], "job": True, "files": True}
    asked = [[one.store, one.id] for one in entries if isinstance(one, Question)]
    read = [
        [one.store, one.conversation, one.through] for one in entries if isinstance(one, MemoryRead) and one.through
    ]
    is_job = any(isinstance(one, Queued) for one in entries)
    has_files = any(isinstance(one, Captured) for one in entries)
    if not (has_files or any(isinstance(one, AttemptEnded) and not one.error for one in entries)):
        has_files = await chunks.has_claims(store, run_id)  # It may have died during its first capture.
    belongings = {"asked": asked, "read": read, "job": is_job, "files": has_files}
    return belongings if any(belongings.values()) else None


def _is_newer(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, NewerFormatError) or _is_newer(error.__cause__))


async def _remove_cluster_records(store: Store, run_ids: set[str]) -> None:
    records = store.records
    for kind in (launches, task_records):
        used = set(await records.folders(kind.PARENT))
        for run_id in run_ids if used else ():
            if (folder := kind.folder_of(run_id)) in used and not await is_stored(store, run_id):
                for name in await records.names(folder):  # In order, so that a permit goes before the mark of its use.
                    await records.delete(folder, [name])


async def _clean_up(store: Store, name: str, clean_up: Json) -> None:
    folders: set[tuple[str | None, str]] = {(None, folder) for folder in clean_up["conversations"]}
    asked: dict[str | None, set[str]] = {}
    jobs, with_files = [], []
    for run_id, belongings in clean_up["belongings"].items():
        if await is_stored(store, run_id):
            continue  # It was live, or has been started again.
        jobs += [run_id] if belongings["job"] else []
        with_files += [run_id] if belongings["files"] else []
        for url, id in belongings["asked"]:
            asked.setdefault(url, set()).add(id)
        for url, folder, through in belongings["read"]:
            await conversations.remove_reader(store_or(url, store), folder, through, run_id)
            folders.add((url, folder))
    await queue.remove_all(store.records, jobs)
    await chunks.release(store, with_files, functools.partial(is_stored, store))
    await watchers.remove_all(store, clean_up["runs"])
    await _remove_cluster_records(store, {*clean_up["runs"], *clean_up.get("members", ())})
    asked_to_cancel = await cancellations.among(store.records, clean_up.get("members", ()))
    await cancellations.remove(store.records, [one for one in asked_to_cancel if not await is_stored(store, one)])
    for url, ids in asked.items():
        await questions.withdraw(store_or(url, store).records, ids)
    for url, folder in folders:
        await _remove_unused_exchanges(store_or(url, store), folder)
    await store.records.delete(_CLEAN_UPS, [name])


async def _remove_unused_exchanges(store: Store, folder: str) -> None:
    """Remove the exchanges of a deleted conversation that no stored run needs for its replay."""
    await conversations.collect(store, folder, lambda one: is_stored(store_or(one["store"], store), one["run"]))
