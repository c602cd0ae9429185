"""A run's conversation: read once, as a step, and added to once, when the run has succeeded."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .._codec import Json
from .._errors import ConfigError
from .._journal import conversations
from .._journal.choice import current_store
from .attempt import Attempt


@dataclass(frozen=True)
class Memory:
    """Messages in the SDK's own JSON, and state, in which a later value of a key replaces an earlier one."""

    messages: Sequence[Json] = ()
    state: dict[str, Json] = field(default_factory=dict)


async def snapshot(sdk: str, key: str, window: int | None) -> Json:
    """What a run records of the conversation. `id` is that of the exchange which it will add."""
    exchanges = await conversations.read(current_store(), key)
    spoken = [exchange for exchange in exchanges if exchange["messages"]]  # A pipeline's have only state.
    shown = spoken if window is None else spoken[max(len(spoken) - window, 0) :]
    if shown and (other := next((exchange["sdk"] for exchange in spoken if exchange["sdk"] != sdk), None)):
        raise ConfigError(
            f"The memory {key!r} was written by the {other} adapter, whose messages the {sdk} adapter cannot send. "
            "Use another memory_key=, or delete that conversation with delete_memory."
        )
    return {
        "id": uuid.uuid4().hex[:16],
        "messages": [message for exchange in shown for message in exchange["messages"]],
        "state": {name: value for exchange in exchanges for name, value in exchange["state"].items()},
        "references": {name: value for exchange in shown for name, value in exchange["references"].items()},
    }


async def commit(attempt: Attempt, sdk: str, key: str, read: Json, revision: int, added: Memory) -> None:
    exchange = {"sdk": sdk, "run": attempt.run_id, "time": round(time.time(), 3), "references": attempt.returned}
    exchange |= {"messages": list(added.messages), "state": added.state}
    if (added.messages or added.state) and not attempt.forked:
        await conversations.add(current_store(), key, read["id"], revision, exchange)


async def read_memory(memory_key: str) -> list[dict[str, Any]]:
    """A conversation's exchanges, oldest first. Each has its `run`, `time`, `sdk`, `messages` and `state`."""
    return conversations.public(await conversations.read(current_store(), memory_key))


async def delete_memory(memory_key: str) -> int:
    """Delete a conversation, and return how many exchanges it had. The journals of its runs keep their copies."""
    return await conversations.delete(current_store(), memory_key)
