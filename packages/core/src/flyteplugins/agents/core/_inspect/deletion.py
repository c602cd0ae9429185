"""Deleting runs and conversations, with all that the store keeps for them."""

import contextlib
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
from .tree import RunTree, load_tree, readable, warn_unreadable


async def delete_runs(store: Store, run_ids: Sequence[str]) -> None:
    """Delete these runs and those below them. Raises `RunConflictError`, and deletes none, if one is live."""
    members = [member for run_id in run_ids for member in await listing.family_ids(store, run_id)]
    asked: list[ApprovalRequested | UnsafeStarted] = []
    reads: list[tuple[str, MemoryRead]] = []
    for member in (members := list(dict.fromkeys(members))):
        with contextlib.suppress(UnreadableRunError):  # A damaged run can be deleted too.
            entries = (await store.read(member)).entries
            asked += [entry for entry in entries if isinstance(entry, ApprovalRequested | UnsafeStarted)]
            reads += [(member, entry) for entry in entries if isinstance(entry, MemoryRead) and entry.through]
    await store.remove(members)

    for url in {question.store for question in asked}:
        ids = {question.id for question in asked if question.store == url}
        await questions.withdraw(store_or(url, store).records, ids)
    for member, read in reads:
        await conversations.remove_reader(store_or(read.store, store), read.conversation, read.through, member)
    for url, folder in {(read.store, read.conversation) for _, read in reads}:
        await _collect(store_or(url, store), folder)


async def delete_conversation(store: Store, key: str) -> int:
    count = await conversations.delete(store, key)
    await _collect(store, conversations.folder_of(key))
    return count


async def _collect(store: Store, folder: str) -> None:
    async def is_stored(reader: Json) -> bool:
        try:
            return bool(await store_or(reader["store"], store).get(reader["run"], summary=True))
        except UnreadableRunError:
            return True

    await conversations.collect(store, folder, is_stored)


async def prune(
    store: Store, run_ids: Sequence[str], *, seconds: float, unfinished: bool, memory: bool, dry_run: bool
) -> Pruned:
    before = time.time() + 0.001 - seconds  # Entries' times are rounded to a millisecond.
    still_open = set() if unfinished else await _open_groups(store)

    async def may_go(tree: RunTree) -> bool:
        if any(member.live or member.state.updated > before for member in tree.members()):
            return False
        root = tree if tree.outermost == tree.state.id else await load_tree(store, tree.outermost, summary=True)
        return _group(root) not in still_open

    gone, spared = list[str](), 0
    for run_id in dict.fromkeys(run_ids):
        try:
            goes = await may_go(await load_tree(store, run_id, summary=True))
        except UnreadableRunError as error:
            if not (goes := unfinished):
                warn_unreadable(error)
        gone, spared = gone + [run_id] * goes, spared + (not goes)
    if not run_ids:
        verdicts = [(tree.state.id, await may_go(tree)) async for tree in listing.trees(store)]
        gone = [run_id for run_id, goes in reversed(verdicts) if goes]
        spared = len(verdicts) - len(gone)
    keys = await conversations.keys_before(store, before) if memory else []
    if not dry_run:
        await delete_runs(store, gone)
        for key in keys:
            await delete_conversation(store, key)
    return Pruned(runs=gone, memory=keys, spared=spared)


def _group(tree: RunTree) -> tuple[str, str]:
    """A retry of a Flyte run replays all its agent runs, so none of them may go while one is unfinished."""
    first = tree.state.first_attempt
    return ("task", first.task[0]) if first and first.task else ("run", tree.state.id)


async def _open_groups(store: Store) -> set[tuple[str, str]]:
    groups = set()
    async for batch in store.query(Index.UNFINISHED):
        for run_id in batch:
            if (found := await readable(store, run_id)) and not found.state.finished:
                tree = await load_tree(store, run_id, summary=True)
                groups |= {_group(tree)} if tree.outermost == run_id else set()
    return groups
