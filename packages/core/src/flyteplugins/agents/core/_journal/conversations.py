"""Memory: a conversation is a folder of numbered records, each created once and each with one whole exchange.

A run does not copy what it reads. It notes the last record that it saw, and registers as a reader. Deleting a
conversation adds a record that hides all before it; those are removed as soon as no stored run has read them.
Erasing an exchange empties its record, which keeps its place, since runs refer to records by their names.
"""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from .._codec import Json, digest, dumps
from .._errors import ConfigError, JournalError
from .._records.encoding import NewerFormatError
from .._records.entries import FORMAT
from .protocol import Store, read_folder

_ROOT, _READERS = "memory", "memory-readers"
# A name is `<position>-<id>-<revision>` in format 1. With one ending for all, only one writer can win a position.
_NAME_ENDING = "-v2-0"
# The whole state is stored again once it costs no more than this many bytes for each record since the last time.
_STATE_BYTES_PER_RECORD = 2048

T = TypeVar("T")


class _RecordGoneError(JournalError):
    pass


@dataclass
class Conversation:
    """A conversation as it was at one moment.

    Attributes:
        exchanges: Oldest first. With a window, only the latest ones that have messages.
        state: What all its exchanges have added up to, whatever the window.
        unsummed: How many of the latest records had to be read for the state.
    """

    exchanges: list[Json] = field(default_factory=list)
    state: dict[str, Json] = field(default_factory=dict)
    unsummed: int = 0


def folder_of(key: str) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"A memory key is text, not {key!r}.")
    return f"{_ROOT}/{digest(key, 40)}"


async def read(store: Store, folder: str, *, window: int | None = None, through: str | None = None) -> Conversation:
    """The conversation as it is now, or as it was when `through` was its last record."""
    if through == "":
        return Conversation()
    if through is None:
        return await _with_names(store, folder, lambda names: _read(store, folder, names, window))

    async def read_through(names: Sequence[str]) -> Conversation:
        if through not in names:
            raise JournalError(
                f"The conversation that this run read is gone from {store.location}/{folder}. Restore it, or use "
                "another run_id=."
            )
        return await _read(store, folder, [name for name in names if name <= through], window)

    return await _with_names(store, folder, read_through)


async def read_and_keep(
    store: Store, folder: str, *, window: int | None, run_id: str | None, run_store: str | None = None
) -> tuple[str, Conversation]:
    """Return a conversation's last record and its content, which are kept for as long as the run is stored.

    `run_id` is `None` for a run that is not stored, and `run_store` is the run's store if that is another.
    """

    async def read_last(names: Sequence[str]) -> tuple[str, Conversation]:
        through = max(names, default="")
        if through and run_id is not None:
            reader = {"run": run_id, "store": run_store}
            await store.records.create(_readers_folder(folder), _reader_name(through, run_id), reader)
            # A deletion adds its record and then looks for readers. So either it finds us, or we find it.
            later = [name for name in await store.records.names(folder) if name > through]
            found = await store.records.read(folder, later) if later else {}
            if len(found) < len(later) or any("deleted" in record for record in found.values()):
                await remove_reader(store, folder, through, run_id)
                return await read_and_keep(store, folder, window=window, run_id=run_id, run_store=run_store)
        return through, await _read(store, folder, names, window)

    return await _with_names(store, folder, read_last)


async def _with_names(store: Store, folder: str, work: Callable[[Sequence[str]], Awaitable[T]]) -> T:
    """Call `work` with the names of the records, and again if a deletion removes some before it has read them."""
    names = await store.records.names(folder)
    while True:
        try:
            return await work(names)
        except _RecordGoneError:
            if names == (names := await store.records.names(folder)):
                raise


async def _read(store: Store, folder: str, names: Sequence[str], window: int | None) -> Conversation:
    """Read from the newest record back, until there is enough for the window and for the state."""
    records: list[Json] = []
    while len(records) < len(names) and not _suffice(records, window):
        end, count = len(names) - len(records), len(names) if window is None else max(window, len(records), 1)
        records = await _fetch(store, folder, names[max(end - count, 0) : end]) + records
    records = records[max((at + 1 for at, record in enumerate(records) if "deleted" in record), default=0) :]
    summed = max((at + 1 for at, record in enumerate(records) if "all_state" in record), default=0)

    exchanges = exchanges_in(records)
    state = dict(records[summed - 1]["all_state"]) if summed else {}
    for record in records[summed:] if summed else exchanges:
        state |= record["state"]
    if window is not None:
        spoken = [exchange for exchange in exchanges if exchange["messages"]]  # A pipeline's have only state.
        exchanges = spoken[max(len(spoken) - window, 0) :]
    return Conversation(exchanges, state, len(records) - summed)


def exchanges_in(records: Iterable[Json]) -> list[Json]:
    """The exchanges since the last deletion. Of those with one id, the newest revision takes the place of the first."""
    latest: dict[str, Json] = {}
    for record in records:
        if "deleted" in record:
            latest.clear()
        elif record["id"] not in latest or record["revision"] > latest[record["id"]]["revision"]:
            latest[record["id"]] = record
    return [record for record in latest.values() if "erased" not in record]


def _suffice(records: Sequence[Json], window: int | None) -> bool:
    if any("deleted" in record for record in records):
        return True
    if window is None or any(record["format"] == 1 or record.get("replaces") for record in records if window):
        return False  # Where such an exchange belongs can be told only from the records before it.
    has_state = any("all_state" in record for record in records)
    return has_state and sum(bool(record["messages"]) for record in records) >= window


async def _fetch(store: Store, folder: str, names: Sequence[str]) -> list[Json]:
    found = await store.records.read(folder, names)
    if len(found) < len(names):
        raise _RecordGoneError(f"The memory at {store.location}/{folder} lists a record that cannot be read.")
    for name, record in found.items():
        if record["format"] > FORMAT:
            raise JournalError(f"The memory at {store.location}/{folder} {NewerFormatError(record['format'])}")
        if record["format"] == 1:
            _, record["id"], revision = name.split("-")
            record["revision"] = int(revision)
    return [found[name] for name in names]


async def add(store: Store, key: str, exchange: dict[str, Json], *, after: str = "") -> None:
    """Put an exchange at the end, unless it is there already. `after` is a record that is known to be older."""
    folder = folder_of(key)

    async def try_to_add(names: Sequence[str]) -> bool:
        nonlocal after
        later = await _fetch(store, folder, [name for name in names if name > after])
        revisions = [record["revision"] for record in later if record.get("id") == exchange["id"]]
        if any(revision >= exchange["revision"] for revision in revisions):
            return True
        record = {"format": FORMAT, "key": key, **exchange}
        if revisions:
            earlier = (await _read(store, folder, names, None)).exchanges
            parts = ({one["id"]: one for one in earlier} | {exchange["id"]: exchange}).values()
            record |= {"replaces": True, "all_state": {k: v for part in parts for k, v in part["state"].items()}}
        else:
            after = max(names, default=after)
            before = await _read(store, folder, names, 0)
            if len(dumps(state := before.state | exchange["state"])) <= (before.unsummed + 1) * _STATE_BYTES_PER_RECORD:
                record["all_state"] = state
        stored = await store.records.create(folder, _next_name(names), record)
        return (stored.get("id"), stored.get("revision")) == (exchange["id"], exchange["revision"])

    while not await _with_names(store, folder, try_to_add):
        pass  # Another writer took that position.


def _next_name(names: Sequence[str]) -> str:
    return f"{int(names[-1].partition('-')[0]) + 1 if names else 1:09}{_NAME_ENDING}"


async def delete(store: Store, key: str) -> int:
    """Hide a conversation from all later runs, and return how many exchanges it had."""
    folder, marker = folder_of(key), {"format": FORMAT, "deleted": True}

    async def try_to_delete(names: Sequence[str]) -> int | None:
        count = len((await _read(store, folder, names, None)).exchanges)
        return count if not count or await store.records.create(folder, _next_name(names), marker) == marker else None

    while (count := await _with_names(store, folder, try_to_delete)) is None:
        pass  # A writer took that position.
    return count


async def every(store: Store) -> AsyncIterator[tuple[str, dict[str, Json]]]:
    """Yield each conversation's folder with all its records by name, also those that a deletion hides."""
    for folder in await store.records.folders(_ROOT):
        yield folder, await _all_records(store, folder, {})


async def _all_records(store: Store, folder: str, known: dict[str, Json]) -> dict[str, Json]:
    async def fetch(names: Sequence[str]) -> dict[str, Json]:
        new = [name for name in names if name not in known]
        found = known | dict(zip(new, await _fetch(store, folder, new), strict=True))
        return {name: found[name] for name in names}

    return await _with_names(store, folder, fetch)


async def erase(store: Store, folder: str, exchange_ids: Collection[str]) -> None:
    """Empty the records of these exchanges, and take their state out of every stored sum."""
    fence = _emptied({"format": FORMAT, "id": uuid.uuid4().hex, "revision": 0})
    records: dict[str, Json] = {}
    while records := await _all_records(store, folder, records):
        earlier, state = list[Json](), dict[str, Json]()
        for name, stored in list(records.items()):
            earlier.append(record := _emptied(stored) if stored.get("id") in exchange_ids else stored)
            if "deleted" in record or record.get("replaces") or (record["format"] == 1 and record["revision"]):
                state = {key: value for one in exchanges_in(earlier) for key, value in one["state"].items()}
            else:
                state = state | record["state"]
            records[name] = record | {"all_state": state} if "all_state" in stored else record
            if records[name] != stored:
                await store.records.replace(folder, name, records[name])
        # A writer may have summed the old state. Either it loses the next position and sums again, or we do.
        if await store.records.create(folder, _next_name(list(records)), fence) == fence:
            return


def _emptied(record: Json) -> Json:
    kept = {name: record[name] for name in ("format", "id", "revision", "replaces") if name in record}
    return kept | {"erased": True, "messages": [], "state": {}, "references": {}}


async def remove_reader(store: Store, folder: str, through: str, run_id: str) -> None:
    await store.records.delete(_readers_folder(folder), [_reader_name(through, run_id)])


async def collect(store: Store, folder: str, is_stored: Callable[[Json], Awaitable[bool]]) -> None:
    """Remove the deleted exchanges that no stored run has read. `is_stored` tells whether a reader's run still is."""
    names = await store.records.names(folder)
    deletions = sorted(
        name for name, record in (await store.records.read(folder, names)).items() if "deleted" in record
    )
    if not deletions:
        return
    readers_folder, start = _readers_folder(folder), ""
    readers = await read_folder(store.records, readers_folder)
    for deletion in deletions:
        needed = start
        for name in sorted((name for name in readers if start < _through(name) < deletion), reverse=True):
            if await is_stored(readers[name]):
                needed = _through(name)
                break
            await store.records.delete(readers_folder, [name])
        await store.records.delete(folder, [name for name in reversed(names) if needed < name < deletion])
        start = deletion


def _readers_folder(folder: str) -> str:
    return f"{_READERS}{folder.removeprefix(_ROOT)}"


def _reader_name(through: str, run_id: str) -> str:
    return f"{through}-{digest(run_id, 32)}"


def _through(reader_name: str) -> str:
    return reader_name.rpartition("-")[0]


async def keys_before(store: Store, moment: float) -> list[str]:
    """The keys of the conversations that nothing has been added to since then."""
    latest: list[Json] = []
    for folder in await store.records.folders(_ROOT):
        for name in reversed(await store.records.names(folder)):
            if found := [one for one in (await store.records.read(folder, [name])).values() if "erased" not in one]:
                latest += found
                break
    return sorted(record["key"] for record in latest if "deleted" not in record and record["time"] <= moment)
