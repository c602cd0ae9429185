"""Lists a store's runs, and finds them by id."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

from .._errors import ConfigError, NotFoundError, UnreadableRunError
from .._journal.protocol import Index, Store
from .info import RunStatus
from .tree import RunTree, get_run, is_stored, load_tree, not_found, warn_unreadable

_CONCURRENT_READS = 32
_MAX_SUGGESTIONS = 5
_MAX_COUNTED = 1005


async def trees(
    store: Store,
    *,
    status: RunStatus | None = None,
    labels: Mapping[str, str] | None = None,
    nested: bool = False,
    limit: int | None = None,
    after: str | None = None,
) -> AsyncGenerator[RunTree, None]:
    """Yield the runs that match, newest first. Reading stops once `limit` of them have been found."""
    start = None if after is None else await get_run(store, after)
    index = Index.ALL if nested else Index.OUTERMOST
    if status not in (None, RunStatus.FINISHED, RunStatus.CANCELLED):
        index = Index.UNFINISHED

    def matches(tree: RunTree) -> bool:
        has_labels = (labels or {}).items() <= tree.state.labels.items()
        return (nested or tree.outermost == tree.state.id) and status in (None, tree.status) and has_labels

    seen, found = set[str](), 0
    cancelled = status is RunStatus.CANCELLED
    async for batch in store.query(index, after=start.state if start else None, labels=labels, cancelled=cancelled):
        pending = [run_id for run_id in dict.fromkeys(batch) if run_id not in seen]
        seen.update(pending)
        while pending:
            count = _CONCURRENT_READS if limit is None else min(limit - found, _CONCURRENT_READS)
            loaded, pending = await asyncio.gather(*(_load(store, one) for one in pending[:count])), pending[count:]
            for tree in filter(matches, filter(None, loaded)):
                found += 1
                yield tree
            if found == limit:
                return


async def _load(store: Store, run_id: str) -> RunTree | None:
    try:
        with contextlib.suppress(NotFoundError):  # The index may name a run that has been deleted.
            return await load_tree(store, run_id, summary=True)
    except UnreadableRunError as error:
        warn_unreadable(error)
    return None


async def complete_id(store: Store, prefix: str) -> str:
    """Return the id of the one run whose id is `prefix` or starts with it."""
    if not isinstance(prefix, str):
        raise not_found(store, prefix)
    if await _exists(store, prefix):
        return prefix
    matches = await store.ids_starting(prefix, _MAX_COUNTED) if prefix and prefix.isprintable() else []
    if not matches:
        raise not_found(store, prefix)
    if len(matches) > 1:
        at_least = "at least " * (len(matches) == _MAX_COUNTED)
        more = f" and {at_least}{len(matches) - _MAX_SUGGESTIONS} more" * (len(matches) > _MAX_SUGGESTIONS)
        raise ConfigError(f"The id {prefix!r} is ambiguous: it starts {', '.join(matches[:_MAX_SUGGESTIONS])}{more}.")
    return matches[0]


async def _exists(store: Store, run_id: str) -> bool:
    return run_id.isprintable() and await is_stored(store, run_id)


async def family_ids(store: Store, run_id: str) -> list[str]:
    """Return the ids of a run and all its descendants, each after its parent. Raises `NotFoundError`."""
    if not await _exists(store, run_id):
        raise not_found(store, run_id)
    family, seen = [run_id], {run_id}
    for member in family:
        children = [child for child in await store.children(member) if child not in seen]
        seen.update(children)
        family += children
    return family
