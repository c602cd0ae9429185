"""Chooses the runs and conversations that `Runs.prune` deletes."""

import time
from collections.abc import Sequence

from .._errors import UnreadableRunError
from .._journal import conversations
from .._journal.protocol import Index, Store
from . import listing
from .deletion import delete_conversation, delete_idle_runs, finish_killed_deletions
from .info import Pruned
from .tree import RunTree, get_if_readable, load_tree, warn_unreadable


async def prune(
    store: Store,
    run_ids: Sequence[str] | None,
    *,
    seconds: float,
    unfinished: bool,
    rescued: bool,
    memory: bool,
    dry_run: bool,
) -> Pruned:
    before = time.time() + 0.001 - seconds  # Entries' times are rounded to a millisecond.
    finished = [] if dry_run else await finish_killed_deletions(store)
    unfinished_groups = set() if unfinished else await _unfinished_groups(store)

    async def can_delete(tree: RunTree) -> bool:
        if any(member.live or member.state.updated > before for member in tree.members()):
            return False
        if not rescued and any(member.state.has_rescued_files for member in tree.members()):
            return False
        # A nested run that has its own `run_id` can be resumed even after the run around it has finished.
        if not unfinished and any(not (member.state.origin or member.state.has_ended) for member in tree.members()):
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
        verdicts = [
            (run_id, await can_delete_named(run_id)) for run_id in dict.fromkeys(run_ids) if run_id not in finished
        ]
    deleted = [run_id for run_id, deletable in verdicts if deletable]
    keys = await conversations.keys_before(store, before) if memory else []
    if not dry_run:
        if deleted:
            await delete_idle_runs(store, deleted)
        for key in keys:
            await delete_conversation(store, key)
    return Pruned(runs=finished + deleted, memory=keys, spared=len(verdicts) - len(deleted))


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
            if (found := await get_if_readable(store, run_id)) and not found.state.has_ended:
                tree = await load_tree(store, run_id, summary=True)
                groups |= {_retry_group(tree)} if tree.outermost == run_id else set()
    return groups
