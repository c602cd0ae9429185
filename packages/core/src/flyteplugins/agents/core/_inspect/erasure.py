"""Erases the runs that have some labels, with what they added to memory and every copy of that.

The runs go first, so that a running one refuses the whole erasure. What only their logs can tell is stored before that,
as a note, and the next erasure with the same labels finishes a killed one from its notes.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .._codec import Json, digest
from .._errors import NotFoundError, RunConflictError, UnreadableRunError
from .._journal import conversations, questions, watchers
from .._journal.choice import store_flag, store_or
from .._journal.exclusive import exclusively
from .._journal.protocol import Index, Store, read_folder
from .._records.entries import Forked, MemoryRead, Value
from .._records.state import PIPELINE, RunState
from .._text import logger, printable
from . import deletion, listing
from .copies import ErasedExchanges, is_copy
from .info import Erased
from .tree import get_if_readable, is_stored, warn_unreadable

_NOTES = "erasures"
_LOCK = "\terasure"


@dataclass
class _Survey:
    """What one pass over all runs finds.

    Attributes:
        matching: The runs that have the labels, and the forks of those.
        copiers: The runs that have a copy of a conversation.
    """

    matching: dict[str, RunState] = field(default_factory=dict)
    copiers: list[str] = field(default_factory=list)
    pipelines: list[str] = field(default_factory=list)
    unreadable: dict[str, UnreadableRunError] = field(default_factory=dict)


async def erase(store: Store, labels: dict[str, str], *, dry_run: bool) -> Erased:
    if dry_run:
        erased, unreadable = await _erase(store, labels, dry_run=True)
        for error in unreadable:
            warn_unreadable(error)
        return erased
    # Two erasures that rewrite one record could each put back what the other took out.
    async with exclusively(store, _LOCK):
        erased, unreadable = await _erase(store, labels, dry_run=False)
    for run_id in erased.outer_runs:
        logger.warning("Run %r started an erased run, and may quote it. It lacks the labels, so it is kept.", run_id)
    if unreadable:
        raise UnreadableRunError(
            f"The erasure could not search {len(unreadable)} of the runs, and is otherwise done. Repair or delete "
            f"them, and erase again. {unreadable[0]}"
        )
    return erased


async def _erase(store: Store, labels: dict[str, str], *, dry_run: bool) -> tuple[Erased, list[UnreadableRunError]]:
    if not dry_run:
        await deletion.finish_killed_deletions(store)
    survey, notes = await _survey(store, labels), _Notes(store, labels)
    await notes.load()
    members = await _families(store, survey.matching)
    roots = [state for state in survey.matching.values() if not (state.parent and state.parent[0] in members)]
    await deletion.refuse_running(store, members)
    outer = [run_id for root in roots for run_id in await _outer_runs(store, root)]
    if members:
        note = {"runs": [root.id for root in roots], "outer": outer, **await _exchanges_added(store, members)}
        name = await notes.add(note, persist=not dry_run)
        if not dry_run:
            await _delete(store, note["runs"], notes, name)

    added = {(run_id, id) for run_id, id in notes.all("exchanges")}

    def chooses(exchange: Json) -> bool:
        is_added = not added.isdisjoint([(exchange["run"], exchange["id"]), (exchange["run"], None)])
        return is_added or labels.items() <= exchange.get("labels", {}).items()

    memories = [store, *(store_or(url, store) for url in notes.all("stores"))]
    exchanges = ErasedExchanges(chooses)
    for memory in memories:
        await exchanges.find_in(memory)
    readers = dict.fromkeys(survey.copiers + (survey.pipelines if exchanges.have_state else []))
    edited = []
    for run_id in (run_id for run_id in readers if run_id not in members):
        try:
            if dry_run:
                edited += [run_id] if exchanges.edit((await store.read(run_id)).entries) else []
            elif await store.rewrite(run_id, exchanges.edit):
                edited.append(run_id)
        except UnreadableRunError as error:
            survey.unreadable[run_id] = error
    if not dry_run:
        await _remove_live_text(store, notes)
        await _finish(memories, exchanges, notes)
    erased = Erased(
        runs=notes.all("runs"),
        exchanges=sum(map(len, exchanges.ids.values())),
        edited_runs=edited,
        outer_runs=[run_id for run_id in notes.all("outer") if run_id not in members],
    )
    return erased, [error for run_id, error in survey.unreadable.items() if run_id not in members]


async def _delete(store: Store, run_ids: Sequence[str], notes: "_Notes", name: str) -> None:
    try:
        await deletion.delete_runs(store, run_ids, missing_ok=True)
    except RunConflictError:
        await notes.drop_if_unused(name)
        raise


async def _remove_live_text(store: Store, notes: "_Notes") -> None:
    """A job whose process died in a nested run's turn still has the start of that turn's answer."""
    gone = set(notes.all("members"))
    for folder in map(watchers.text_folder, notes.all("outer")):
        pieces = await read_folder(store.records, folder)
        await store.records.delete(folder, [name for name, piece in pieces.items() if piece["run_id"] in gone])


async def _finish(memories: Sequence[Store], exchanges: ErasedExchanges, notes: "_Notes") -> None:
    """Erase the exchanges themselves. That comes last, since their copies are recognised by them."""
    if exchanges.ids:
        await notes.add({"folders": list(exchanges.ids)})
    gone = set(notes.all("runs"))
    for memory in memories:
        for folder in notes.all("folders"):
            await conversations.erase(memory, folder, exchanges.ids.get(folder, ()))
        # A nested run that has no log leaves its question behind if its process dies.
        posted = await questions.unanswered(memory.records) if gone else []
        await questions.withdraw(memory.records, [one["id"] for one in posted if one.get("outermost") in gone])
    await notes.clear()
    for memory in memories:
        await memory.wipe()


class _Notes:
    """What this erasure, and any killed one with the same labels, has stored. Each note maps names to lists."""

    def __init__(self, store: Store, labels: Mapping[str, str]) -> None:
        self._store = store
        self._folder = f"{_NOTES}/{digest(sorted(labels.items()), 32)}"
        self._notes: dict[str, Json] = {}

    async def load(self) -> None:
        self._notes = await read_folder(self._store.records, self._folder)

    async def add(self, note: dict[str, Json], *, persist: bool = True) -> str:
        self._notes[name := uuid.uuid4().hex] = note
        if persist:
            await self._store.records.create(self._folder, name, note)
        return name

    def all(self, name: str) -> list[Json]:
        items = (item for note in self._notes.values() for item in note.get(name, ()))
        return list({repr(item): item for item in items}.values())

    async def drop_if_unused(self, name: str) -> None:
        """Take back a note if all its runs are still there."""
        if all([await is_stored(self._store, run_id) for run_id in self._notes[name]["members"]]):
            await self._store.records.delete(self._folder, [name])

    async def clear(self) -> None:
        await self._store.records.delete(self._folder, self._notes)


async def _survey(store: Store, labels: Mapping[str, str]) -> _Survey:
    survey, forks = _Survey(), list[RunState]()

    async def look_at(run_id: str) -> None:
        try:
            if (found := await store.get(run_id, summary=True)) is None:
                return
        except UnreadableRunError as error:
            survey.unreadable[run_id] = error
            return
        if labels.items() <= (state := found.state).labels.items():
            survey.matching[run_id] = state
        elif state.forked:
            forks.append(state)
        survey.copiers += [run_id] if state.copies_memory else []
        survey.pipelines += [run_id] if state.sdk == PIPELINE else []

    async for batch in store.query(Index.ALL):
        await asyncio.gather(*map(look_at, batch))
    # A fork lacks the labels that its source got later. It has its source's first entry, unlike a namesake of that.
    starts = {run_id: state.first_attempt.time for run_id, state in survey.matching.items() if state.first_attempt}
    for fork in forks:
        if fork.first_attempt and (start := fork.first_attempt.time) in starts.values():
            entries = (await store.read(fork.id)).entries
            if any(isinstance(entry, Forked) and starts.get(entry.source) == start for entry in entries):
                survey.matching[fork.id] = fork
    survey.matching = dict(sorted(survey.matching.items(), key=lambda item: (item[1].started, item[0])))
    return survey


async def _families(store: Store, run_ids: Iterable[str]) -> set[str]:
    members: set[str] = set()
    for run_id in run_ids:
        with contextlib.suppress(NotFoundError):  # Somebody has just deleted it.
            members.update(() if run_id in members else await listing.family_ids(store, run_id))
    return members


async def _outer_runs(store: Store, erased: RunState) -> list[str]:
    """Return the runs around an erased run. Raises `RunConflictError` if one of them would start it again."""
    outer, state, is_reached = list[str](), erased, True
    while state.parent and state.parent[0] not in outer and (found := await get_if_readable(store, state.parent[0])):
        call, state = state.parent[1], found.state
        outer.append(state.id)
        # A call that has an outcome is replayed from that. Any other code runs again in each attempt.
        is_reached = is_reached and not state.cancelled and (not call or state.open_calls.get(call, False))
        if is_reached and not state.finished:
            raise RunConflictError(
                printable(
                    f"Run {state.id!r} is unfinished and lacks the labels, and would repeat run {erased.id!r} if that "
                    "were erased. Nothing was erased. Let it finish, or end it with: "
                    f"flyte agents cancel {state.id}{store_flag(store)}"
                )
            )
    return outer


async def _exchanges_added(store: Store, members: Iterable[str]) -> dict[str, Json]:
    """The run and the id of each exchange that these runs may have added, and the other stores that they are in."""
    exchanges: list[list[str | None]] = []
    stores: set[str] = set()
    for run_id in members:
        try:
            entries = (await store.read(run_id)).entries
        except UnreadableRunError:
            exchanges.append([run_id, None])  # Every exchange that names this run.
            continue
        exchanges += [[run_id, entry.id] for entry in entries if isinstance(entry, MemoryRead)]
        exchanges += [[run_id, entry.value["id"]] for entry in entries if isinstance(entry, Value) and is_copy(entry)]
        stores |= {entry.store for entry in entries if isinstance(entry, MemoryRead) and entry.store}
    return {"members": sorted(members), "exchanges": exchanges, "stores": sorted(stores)}
