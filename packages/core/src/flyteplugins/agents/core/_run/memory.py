"""A run's conversation: read once, as a step, and added to once, when the run has succeeded."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._codec import Json
from .._errors import ConfigError
from .._journal import conversations
from .._journal.conversations import Conversation
from .._records.entries import MemoryRead, Value
from .._records.paths import ROOT
from .attempt import Attempt
from .step import Step, record_once, run_step


@dataclass(frozen=True)
class Memory:
    """Messages in the SDK's own JSON, and state, in which a later value of a key replaces an earlier one."""

    messages: Sequence[Json] = ()
    state: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Recalled:
    """A conversation as the run's first attempt saw it.

    Attributes:
        name: The name of the step that read it.
        exchange_id: The id of the exchange that the run will add.
        through: The last record that it had.
    """

    name: str
    sdk: str
    key: str
    memory: Memory
    exchange_id: str
    through: str


async def recall(attempt: Attempt, name: str, sdk: str, key: str, window: int | None) -> Recalled:
    store, folder, live = attempt.stores.shared, conversations.folder_of(key), list[Conversation]()

    async def read(generation: int) -> MemoryRead | Value:
        reader = attempt.run_id if attempt.journal else None
        elsewhere = attempt.journal.url if attempt.journal and attempt.journal is not store else None
        through, found = await conversations.read_and_keep(
            store, folder, window=window, run_id=reader, run_store=elsewhere
        )
        live.append(found)
        _check_sdk(live[0], sdk, key)
        entry = MemoryRead(
            path=ROOT.note(name),
            generation=generation,
            id=uuid.uuid4().hex[:16],
            conversation=folder,
            through=through,
            window=window,
            store=attempt.shared_url,
        )
        return await attempt.write(entry)

    entry, _ = await run_step(attempt, Step(path=ROOT.note(name), generation=attempt.generation, execute=read))
    if isinstance(entry, Value):  # Format 1, an import and a fork have a copy.
        copy, through = entry.value, ""
    else:
        found = live or [await conversations.read(store, folder, window=entry.window, through=entry.through)]
        copy, through = as_copy(entry, found[0]), entry.through
    attempt.given |= copy["references"]
    memory = Memory(copy["messages"], copy["state"])
    return Recalled(name=name, sdk=sdk, key=key, memory=memory, exchange_id=copy["id"], through=through)


def as_copy(entry: MemoryRead, conversation: Conversation) -> Json:
    """What a run read, as a value that needs no store."""
    return {
        "id": entry.id,
        "messages": [message for exchange in conversation.exchanges for message in exchange["messages"]],
        "state": conversation.state,
        "references": {name: value for one in conversation.exchanges for name, value in one["references"].items()},
    }


def _check_sdk(conversation: Conversation, sdk: str, key: str) -> None:
    if other := next((one["sdk"] for one in conversation.exchanges if one["messages"] and one["sdk"] != sdk), None):
        raise ConfigError(
            f"The memory {key!r} was written by the {other} adapter, whose messages the {sdk} adapter cannot send. "
            "Use another memory_key=, or delete that conversation with delete_memory."
        )


async def remember(attempt: Attempt, recalled: Recalled, added: Memory) -> None:
    """Add the run's exchange. This is a step too, or replaying a run would bring back a deleted conversation."""
    revision = attempt.state.newest_generation

    async def add() -> None:
        exchange = {
            "id": recalled.exchange_id,
            "revision": revision,
            "sdk": recalled.sdk,
            "run": attempt.run_id,
            "time": round(time.time(), 3),
            "references": attempt.returned,
            "messages": list(added.messages),
            "state": added.state,
        }
        if attempt.state.labels:  # The exchange may outlive its run, and an erasure must still find it.
            exchange["labels"] = attempt.state.labels
        if (added.messages or added.state) and not attempt.forked:
            await conversations.add(attempt.stores.shared, recalled.key, exchange, after=recalled.through)

    await record_once(attempt, ROOT.note(f"{recalled.name}-saved-{revision}"), add, generation=attempt.generation)
