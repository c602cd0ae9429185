"""The copies that runs' logs hold of a conversation, and how erased exchanges are taken out of them.

A fork, an import and a run in format 1 each copy the conversation that they read. A pipeline's output repeats the
`user:` and `app:` state that it read.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from .._codec import Json
from .._journal import conversations
from .._journal.protocol import Store
from .._records.entries import AttemptEnded, AttemptStarted, Entry, MemoryRead, Value
from .._records.paths import ROOT
from .._records.state import MEMORY_PATHS, PIPELINE
from .._run.memory import as_copy
from .._values.packed import without_types

_NAMED_PARTS = ("state", "references")
_ADK_SESSION = ROOT.note("session")


async def make(store: Store, entry: MemoryRead) -> Json:
    """Copy what a run read. The copy's `sources` say which exchange each part of it comes from."""
    read = await conversations.read(store, entry.conversation, window=entry.window, through=entry.through)
    exchanges, shown = read.exchanges, {one["id"] for one in read.exchanges}
    if read.state and entry.window is not None:
        exchanges = (await conversations.read(store, entry.conversation, through=entry.through)).exchanges
    writers = {key: one["id"] for one in exchanges for key in one["state"]}
    sources = [
        {
            **{name: one[name] for name in ("id", "run", "labels") if name in one},
            "messages": len(one["messages"]) if one["id"] in shown else 0,
            "state": [key for key in one["state"] if writers[key] == one["id"]],
            "references": list(one["references"]) if one["id"] in shown else [],
        }
        for one in exchanges
    ]
    return as_copy(entry, read) | {"sources": [one for one in sources if one["messages"] or one["state"]]}


def is_copy(entry: Entry) -> bool:
    if not (isinstance(entry, Value) and entry.path in MEMORY_PATHS and isinstance(entry.value, dict)):
        return False
    return entry.value.keys() >= {"id", "messages", "state", "references"}


@dataclass
class ErasedExchanges:
    """The exchanges that an erasure removes.

    Attributes:
        chooses: Whether to erase an exchange, given its record or its entry in a copy's `sources`.
        affected: All the records of each conversation that has such an exchange, by folder and name.
        ids: The ids of those exchanges, by folder.
        format_1_folders: The folder of every exchange in format 1, by its id.
    """

    chooses: Callable[[Json], bool]
    affected: dict[str, dict[str, Json]] = field(default_factory=dict)
    ids: dict[str, set[str]] = field(default_factory=dict)
    format_1_folders: dict[str, str] = field(default_factory=dict)

    async def find_in(self, store: Store) -> None:
        async for folder, records in conversations.every(store):
            exchanges = [record for record in records.values() if "run" in record]
            self.format_1_folders |= {one["id"]: folder for one in exchanges if one["format"] == 1}
            if ids := {one["id"] for one in exchanges if self.chooses(one)}:
                self.affected[folder], self.ids[folder] = records, ids

    @property
    def have_state(self) -> bool:
        return any(one["state"] for folder in self.ids for one in self._records(folder))

    def edit(self, entries: Sequence[Entry]) -> dict[int, Entry]:
        """Return the entries of another run that hold parts of these exchanges, without those parts."""
        changes: dict[int, Entry] = {}
        state: dict[str, Json] = {}  # The erased state that the run has read.
        messages: list[Json] = []  # The erased messages that it has copied.
        is_pipeline = any(isinstance(entry, AttemptStarted) and entry.sdk == PIPELINE for entry in entries)
        for index, entry in enumerate(entries):
            if isinstance(entry, MemoryRead):
                state |= self._state_read(entry)
            elif isinstance(entry, Value) and is_copy(entry):
                copy = entry.value
                left = self._without_sources(copy) if "sources" in copy else self._without_content(copy, entry.time)
                state |= {key: value for key, value in copy["state"].items() if key not in left["state"]}
                messages += [one for one in copy["messages"] if one not in left["messages"]] if left != copy else []
                changes |= {index: replace(entry, value=left)} if left != copy else {}
            elif isinstance(entry, Value) and entry.path == _ADK_SESSION and (messages or state):
                if (left := _session_without(entry.value, messages, state)) != entry.value:
                    changes[index] = replace(entry, value=left)
            elif isinstance(entry, AttemptEnded) and is_pipeline and isinstance(entry.output, dict):
                output = _without(entry.output, without_types(state).items())
                changes |= {index: replace(entry, output=output)} if output != entry.output else {}
        return changes

    def _records(self, folder: str) -> list[Json]:
        return [one for one in self.affected[folder].values() if one.get("id") in self.ids[folder]]

    def _state_read(self, entry: MemoryRead) -> dict[str, Json]:
        records = (one for name, one in self.affected.get(entry.conversation, {}).items() if name <= entry.through)
        writers = {key: one for one in conversations.exchanges_in(records) for key in one["state"]}
        return {key: one["state"][key] for key, one in writers.items() if one["id"] in self.ids[entry.conversation]}

    def _without_sources(self, copy: Json) -> Json:
        kept, messages, start = [], [], 0
        for source in copy["sources"]:
            if not (self.chooses(source) or any(source["id"] in ids for ids in self.ids.values())):
                kept.append(source)
                messages += copy["messages"][start : start + source["messages"]]
            start += source["messages"]
        if len(kept) == len(copy["sources"]):
            return copy
        named = {part: {name: copy[part][name] for one in kept for name in one[part]} for part in _NAMED_PARTS}
        return copy | named | {"messages": messages, "sources": kept}

    def _without_content(self, copy: Json, made: float) -> Json:
        """A copy in format 1 names neither its conversation nor its exchanges, so they are found by their content."""
        own_folder = self.format_1_folders.get(copy["id"])
        for folder, records in self.affected.items():
            written = [item for one in records.values() for item in one.get("state", {}).items()]
            may_be_this_one = own_folder == folder or all(item in written for item in copy["state"].items())
            if own_folder not in (None, folder) or not may_be_this_one:
                continue
            for one in self._records(folder):
                if "erased" not in one and one["time"] <= made:
                    named = {part: _without(copy[part], one[part].items()) for part in _NAMED_PARTS}
                    copy = copy | named | {"messages": _without_sublist(copy["messages"], one["messages"])}
        return copy


def _session_without(snapshot: Json, events: Sequence[Json], state: dict[str, Json]) -> Json:
    """In format 1, the ADK adapter also recorded the session that it had built from the conversation."""
    if not (isinstance(snapshot, dict) and isinstance(session := snapshot.get("session"), dict)):
        return snapshot
    ids = {event.get("id") for event in events}
    left = {
        "events": [event for event in session.get("events", ()) if event.get("id") not in ids],
        "state": {key: value for key, value in session.get("state", {}).items() if key not in state},
    }
    return snapshot | {"session": session | left}


def _without(values: dict[str, Json], items: Iterable[tuple[str, Json]]) -> dict[str, Json]:
    gone = {key for key, value in items if key in values and values[key] == value}
    return {key: value for key, value in values.items() if key not in gone}


def _without_sublist(messages: list[Json], part: list[Json]) -> list[Json]:
    start = next((at for at in range(len(messages)) if messages[at : at + len(part)] == part), None)
    return messages if start is None else messages[:start] + messages[start + len(part) :]
