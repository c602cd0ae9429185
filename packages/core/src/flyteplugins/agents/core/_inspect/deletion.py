"""Deletes runs and conversations, with everything that the store keeps for them."""

import time
from collections.abc import Sequence

from .._codec import Json
from .._errors import UnreadableRunError
from .._journal import conversations, questions
from .._journal.choice import store_or
from .._journal.protocol import Index, Store
from .._records.entries import ApprovalRequested, MemoryRead, UnsafeStarted
from . import listing
from .info import Pruned
from .tree import RunTree, get_if_readable, load_tree, warn_unreadable


async def delete_runs(store: Store, run_ids: Sequence[str]) -> None:
    """Delete these runs and their descendants. If one is live, raise `RunConflictError` and delete nothing."""
    members = [member for run_id in run_ids for member in await listing.family_ids(store, run_id)]
    asked: list[ApprovalRequested | UnsafeStarted] = []
    reads: list[tuple[str, MemoryRead]] = []
    damaged: set[str] = set()
    for member in (members := list(dict.fromkeys(members))):
        try:
            entries = (await store.read(member)).entries
        except UnreadableRunError:
            damaged.add(member)
            continue
        asked += [entry for entry in entries if isinstance(entry, ApprovalRequested | UnsafeStarted)]
        reads += [(member, entry) for entry in entries if isinstance(entry, MemoryRead) and entry.through]
    await store.remove(members)

    if damaged:  # Their logs cannot tell us what they asked, so search the posted questions.
        posted = await questions.unanswered(store.records)
        await questions.withdraw(store.records, [one["id"] for one in posted if one["run"] in damaged])
    for url in {question.store for question in asked}:
        ids = {question.id for question in asked if question.store == url}
        await questions.withdraw(store_or(url, store).records, ids)
    for member, read in reads:
        await conversations.remove_reader(store_or(read.store, store), read.conversation, read.through, member)
    for url, folder in {(read.store, read.conversation) for _, read in reads}:
        await _remove_unused_exchanges(store_or(url, store), folder)


async def delete_conversation(store: Store, key: str) -> int:
    count = await conversations.delete(store, key)
    await _remove_unused_exchanges(store, conversations.folder_of(key))
    return count


async def _remove_unused_exchanges(store: Store, folder: str) -> None:
    """Remove the exchanges of a deleted conversation that no stored run needs for its replay."""

    async def is_stored(reader: Json) -> bool:
        try:
            return bool(await store_or(reader["store"], store).get(reader["run"], summary=True))
        except UnreadableRunError:
            return True

    await conversations.collect(store, folder, is_stored)


async def prune(
    store: Store, run_ids: Sequence[str] | None, *, seconds: float, unfinished: bool, memory: bool, dry_run: bool
) -> Pruned:
    before = time.time() + 0.001 - seconds  # Entries' times are rounded to a millisecond.
    unfinished_groups = set() if unfinished else await _unfinished_groups(store)

    async def can_delete(tree: RunTree) -> bool:
        if any(member.live or member.state.updated > before for member in tree.members()):
            return False
        # A nested run that has its own `run_id` can be resumed even after the run around it has finished.
        if not unfinished and any(not (member.state.origin or member.state.finished) for member in tree.members()):
            return False
        root = tree if tree.outermost == tree.state.id else await load_tree(store, tree.outermost, summary=True)
        return _retry_group(root) not in unfinished_groups

    async def can_delete_named(run_id: str) -> bool:
        try:
            return await can_delete(await load_tree(store, run_id, summary=True))
        except UnreadableRunError as error:
            if not unfinished:
                warn_unreadable(error)
            return unfinished

    if run_ids is None:
        verdicts = [(tree.state.id, await can_delete(tree)) async for tree in listing.trees(store)][::-1]
    else:
        verdicts = [(run_id, await can_delete_named(run_id)) for run_id in dict.fromkeys(run_ids)]
    deleted = [run_id for run_id, deletable in verdicts if deletable]
    keys = await conversations.keys_before(store, before) if memory else []
    if not dry_run:
        await delete_runs(store, deleted)
        for key in keys:
            await delete_conversation(store, key)
    return Pruned(runs=deleted, memory=keys, spared=len(verdicts) - len(deleted))


def _retry_group(tree: RunTree) -> tuple[str, str]:
    """Return a key that is shared by all the runs that are retried together.

    A retry of a Flyte run replays all its agent runs, so none of them may be pruned while one is unfinished.
    """
    first = tree.state.first_attempt
    return ("task", first.task[0]) if first and first.task else ("run", tree.state.id)


async def _unfinished_groups(store: Store) -> set[tuple[str, str]]:
    groups = set()
    async for batch in store.query(Index.UNFINISHED):
        for run_id in batch:
            if (found := await get_if_readable(store, run_id)) and not found.state.finished:
                tree = await load_tree(store, run_id, summary=True)
                groups |= {_retry_group(tree)} if tree.outermost == run_id else set()
    return groups
