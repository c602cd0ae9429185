"""A run with all that it needs from its store, ready to be forked or moved to another."""

from dataclasses import dataclass, field, replace

from .._codec import Json
from .._errors import ConfigError
from .._journal import conversations, questions
from .._journal.choice import store_or
from .._journal.protocol import Store, StoredRun
from .._records.entries import ApprovalRequested, Entry, MemoryRead, UnsafeStarted, Value
from .._run.memory import as_copy
from .listing import family_ids


@dataclass(frozen=True)
class Bundle:
    """`runs` are a run and those below it, each after its parent. `answers` are those that no log has taken in yet."""

    runs: list[StoredRun]
    answers: dict[str, Json] = field(default_factory=dict)


async def read_family(store: Store, run_id: str) -> list[StoredRun]:
    runs = [await store.read(member) for member in await family_ids(store, run_id)]
    return [run for run in runs if run.entries]


async def load(store: Store, run_id: str) -> Bundle:
    runs, answers = await read_family(store, run_id), dict[str, Json]()
    for run in runs:
        for question in run.state().questions.values():
            records = store_or(question.store, store).records
            answers |= await questions.answers_to(records, [question.id])
    return Bundle([await _standing_alone(store, run) for run in runs], answers)


async def add(store: Store, bundle: Bundle) -> bool:
    """Store a bundle's runs, unless they are there already. Return whether any was new."""
    new = []
    for run in bundle.runs:
        present = (await _standing_alone(store, await store.read(run.id))).entries
        if present and present[: len(run.entries)] != run.entries:
            raise ConfigError(
                f"{store.location} has another run with the id {run.id!r}. Nothing was imported. Prune that one, or "
                "import under another FLYTE_AGENTS_HOME."
            )
        new += [] if present else [run]
    for question_id, answer in bundle.answers.items():  # First, so that no run is ever here without its denial.
        await questions.answer(store.records, question_id, answer)
    await store.add(new)
    return bool(new)


async def _standing_alone(store: Store, run: StoredRun) -> StoredRun:
    """The run with a copy of the conversation that it read, and with no reference to any store."""

    async def detached(entry: Entry) -> Entry:
        if isinstance(entry, MemoryRead):
            source = store_or(entry.store, store)
            read = await conversations.read(source, entry.conversation, window=entry.window, through=entry.through)
            return Value(path=entry.path, generation=entry.generation, time=entry.time, value=as_copy(entry, read))
        return replace(entry, store=None) if isinstance(entry, ApprovalRequested | UnsafeStarted) else entry

    return replace(run, entries=[await detached(entry) for entry in run.entries])
