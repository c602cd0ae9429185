"""Memory: a conversation is a folder of numbered records, each created once and each with one whole exchange.

A run does not copy what it reads. It notes the last record that it saw, and registers as a reader. Deleting a
conversation adds a record that hides all before it; those are removed as soon as no stored run has read them.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from .._codec import Json, digest, dumps
from .._errors import ConfigError, JournalError
from .._records.encoding import NewerFormatError
from .._records.entries import FORMAT
from .protocol import Store

_ROOT, _READERS = "memory", "memory-readers"
# A name is `<position>-<id>-<revision>` in format 1. With one ending for all, only one writer can win a position.
_NAME_ENDING = "-v2-0"
# The whole state is stored again once it costs no more than this many bytes for each record since the last time.
_STATE_BYTES_PER_RECORD = 2048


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


async def last_name(store: Store, folder: str) -> str:
    return max(await store.records.names(folder), default="")


async def read(store: Store, folder: str, *, window: int | None = None, through: str | None = None) -> Conversation:
    """The conversation as it is now, or as it was when `through` was its last record."""
    if through == "":
        return Conversation()
    names = [name for name in await store.records.names(folder) if through is None or name <= through]
    if through and through not in names:
        raise JournalError(
            f"The conversation that this run read is gone from {store.location}/{folder}. Restore it, or use another "
            "run_id=."
        )
    return await _read(store, folder, names, window)


async def _read(store: Store, folder: str, names: Sequence[str], window: int | None) -> Conversation:
    """Read from the newest record back, until there is enough for the window and for the state."""
    records: list[Json] = []
    while len(records) < len(names) and not _suffice(records, window):
        end, count = len(names) - len(records), len(names) if window is None else max(window, len(records), 1)
        records = await _fetch(store, folder, names[max(end - count, 0) : end]) + records
    records = records[max((at + 1 for at, record in enumerate(records) if "deleted" in record), default=0) :]
    summed = max((at + 1 for at, record in enumerate(records) if "all_state" in record), default=0)

    # Of the records with one id, the newest revision takes the place of the first.
    latest: dict[str, Json] = {}
    for record in records:
        if record["id"] not in latest or record["revision"] > latest[record["id"]]["revision"]:
            latest[record["id"]] = record
    exchanges = list(latest.values())
    state = dict(records[summed - 1]["all_state"]) if summed else {}
    for record in records[summed:] if summed else exchanges:
        state |= record["state"]
    if window is not None:
        spoken = [exchange for exchange in exchanges if exchange["messages"]]  # A pipeline's have only state.
        exchanges = spoken[max(len(spoken) - window, 0) :]
    return Conversation(exchanges, state, len(records) - summed)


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
        raise JournalError(f"The memory at {store.location}/{folder} changed while it was read. Try again.")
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
    while True:
        names = await store.records.names(folder)
        later = await _fetch(store, folder, [name for name in names if name > after])
        revisions = [record["revision"] for record in later if record.get("id") == exchange["id"]]
        if exchange["revision"] in revisions:
            return
        record = {"format": FORMAT, "key": key, **exchange}
        if revisions:
            earlier = (await _read(store, folder, names, None)).exchanges
            parts = ({one["id"]: one for one in earlier} | {exchange["id"]: exchange}).values()
            record |= {"replaces": True, "all_state": {k: v for part in parts for k, v in part["state"].items()}}
        else:
            before = await _read(store, folder, names, 0)
            if len(dumps(state := before.state | exchange["state"])) <= (before.unsummed + 1) * _STATE_BYTES_PER_RECORD:
                record["all_state"] = state
        stored = await store.records.create(folder, _next_name(names), record)
        if (stored.get("id"), stored.get("revision")) == (exchange["id"], exchange["revision"]):
            return
        after = after if revisions else max(names, default=after)


def _next_name(names: Sequence[str]) -> str:
    return f"{int(names[-1].partition('-')[0]) + 1 if names else 1:09}{_NAME_ENDING}"


async def delete(store: Store, key: str) -> int:
    """Hide a conversation from all later runs, and return how many exchanges it had."""
    folder, marker = folder_of(key), {"format": FORMAT, "deleted": True}
    while True:
        names = await store.records.names(folder)
        count = len((await _read(store, folder, names, None)).exchanges)
        if not count or await store.records.create(folder, _next_name(names), marker) == marker:
            return count


async def add_reader(store: Store, folder: str, through: str, run_id: str, run_store: str | None) -> None:
    """Keep the records up to `through` for as long as this run is stored. `run_store` is its store, if another."""
    reader = {"run": run_id, "store": run_store}
    await store.records.create(_readers_folder(folder), _reader_name(through, run_id), reader)


async def remove_reader(store: Store, folder: str, through: str, run_id: str) -> None:
    await store.records.delete(_readers_folder(folder), [_reader_name(through, run_id)])


async def collect(store: Store, folder: str, is_stored: Callable[[Json], Awaitable[bool]]) -> None:
    """Remove the deleted exchanges that no stored run has read. `is_stored` tells whether a reader's run still is."""
    names = await store.records.names(folder)
    deletions = [
        name for name, record in zip(names, await _fetch(store, folder, names), strict=True) if "deleted" in record
    ]
    if not deletions:
        return
    readers_folder, start = _readers_folder(folder), ""
    readers = await store.records.read(readers_folder, await store.records.names(readers_folder))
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
        latest += (await store.records.read(folder, (await store.records.names(folder))[-1:])).values()
    return sorted(record["key"] for record in latest if "deleted" not in record and record["time"] <= moment)
