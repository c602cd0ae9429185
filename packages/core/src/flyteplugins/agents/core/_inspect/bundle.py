"""Gathers a run and everything that it needs from its store, so that it can be forked or exported."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .._codec import Json
from .._errors import ConfigError, UnreadableRunError
from .._folder.history import history_of
from .._journal import chunks, questions, queue
from .._journal.choice import store_flag, store_or
from .._journal.protocol import Store, StoredRun
from .._records.blobs import Blob
from .._records.entries import AttemptStarted, Entry, MemoryRead, Question, Value
from . import copies
from .listing import family_ids


@dataclass(frozen=True)
class Bundle:
    """A run with everything that it needs.

    Attributes:
        runs: The run and its descendants, each after its parent.
        answers: The answers that have been given but that no attempt has recorded yet, by question id.
        chunks: The compressed content of their files, by digest. Only an export needs it.
    """

    runs: list[StoredRun]
    answers: dict[str, Json] = field(default_factory=dict)
    chunks: dict[str, bytes] = field(default_factory=dict)


async def read_family(store: Store, run_id: str) -> list[StoredRun]:
    runs = [await store.read(member) for member in await family_ids(store, run_id)]
    return [run for run in runs if run.entries]


async def load(store: Store, run_id: str) -> Bundle:
    runs, answers = await read_family(store, run_id), dict[str, Json]()
    for run in runs:
        for question in run.state().questions.values():
            records = store_or(question.store, store).records
            answers |= await questions.answers_to(records, [question.id])
    return Bundle([await _self_contained(store, run) for run in runs], answers)


def outer_runs(bundle: Bundle) -> set[str]:
    """The ids of the runs outside a bundle that have started one of its runs, in any attempt."""
    starts = (entry for run in bundle.runs for entry in run.entries if isinstance(entry, AttemptStarted))
    return {start.parent[0] for start in starts if start.parent} - {run.id for run in bundle.runs}


def without_mention_of(bundle: Bundle, outer_ids: Collection[str]) -> Bundle:
    """Leave out the ids of these outer runs. The names of Flyte runs go too, since a job's is made from its id."""

    def edited(entry: Entry) -> Entry:
        if not isinstance(entry, AttemptStarted):
            return entry
        return replace(entry, task=None, parent=None if entry.parent and entry.parent[0] in outer_ids else entry.parent)

    return replace(bundle, runs=[replace(run, entries=list(map(edited, run.entries))) for run in bundle.runs])


async def with_chunks(store: Store, bundle: Bundle) -> Bundle:
    wanted = {digest for run in bundle.runs for digest in history_of(run).chunks()}
    found = await store.chunks.get(wanted)
    if missing := wanted - found.keys():
        raise _lost_chunk(store, bundle.runs[0], min(missing))
    return replace(bundle, chunks=dict(sorted(found.items())))


async def add_runs(store: Store, runs: Sequence[StoredRun], content: Mapping[str, bytes]) -> None:
    """Store new runs, after the chunks of their files. `content` has those that the store may lack."""
    for run in runs:
        missing = await chunks.claim(store, run.id, history_of(run).chunks())
        if lost := missing - content.keys():
            raise _lost_chunk(store, run, min(lost))
        if missing:
            await store.chunks.put([Blob(digest, content[digest]) for digest in missing])
    await store.add(runs)


def _lost_chunk(store: Store, run: StoredRun, digest: str) -> UnreadableRunError:
    return UnreadableRunError(
        f"{store.location} lacks a part of the files of run {run.id!r} (chunk {digest}). Restore it from a backup."
    )


async def add(store: Store, bundle: Bundle) -> bool:
    """Store a bundle's runs, unless they are there already. Return whether any was new."""
    new = []
    for run in bundle.runs:
        present = (await _self_contained(store, await store.read(run.id))).entries
        if present and present[: len(run.entries)] != run.entries:
            is_older = present == run.entries[: len(present)]
            raise ConfigError(
                f"{store.location} has {'an earlier copy of the' if is_older else 'another'} run with the id "
                f"{run.id!r}. Nothing was imported. Import into another store, or first delete that run with: "
                f"flyte agents prune --unfinished {shlex.quote(run.id)}{store_flag(store)}"
            )
        new += [] if present else [run]
    # Store the answers first. Otherwise a crash could leave a run whose denied request is open again.
    for question_id, answer in bundle.answers.items():
        await questions.answer(store.records, question_id, answer)
    await add_runs(store, new, bundle.chunks)
    for state in (run.state() for run in bundle.runs):  # Importing again makes up for a crash just here.
        if state.job and not state.has_ended:
            await queue.add(store.records, state.id, state.job.name)
    return bool(new)


async def _self_contained(store: Store, run: StoredRun) -> StoredRun:
    """Return the run with a copy of the conversation that it read, and with no reference to any store."""

    async def detached(entry: Entry) -> Entry:
        if isinstance(entry, MemoryRead):
            copy = await copies.make(store_or(entry.store, store), entry)
            return Value(path=entry.path, generation=entry.generation, time=entry.time, value=copy)
        return replace(entry, store=None) if isinstance(entry, Question) else entry

    return replace(run, entries=[await detached(entry) for entry in run.entries])
