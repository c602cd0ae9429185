"""The agent's tools. Each reports to the harness as it acts."""

import asyncio
import contextlib
import hashlib
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flyte

from flyteplugins.agents.core import ExecutionContext, ToolError

from . import briefing
from .workspace import FOLDER, note

_BLOB_BYTES = 20_000

env = flyte.TaskEnvironment("soak")
stalled = threading.Event()


def pause() -> float:
    return random.uniform(0, briefing.current.longest_pause)


@contextlib.contextmanager
def _acting(order: str, context: ExecutionContext, *, writes: bool) -> Iterator[str]:
    writes = writes and Path(FOLDER).exists()
    briefing.report("ran", order=order, key=context.idempotency_key)
    if writes:
        note(f"began {order}")
    yield f"<{order}#{briefing.current.number}>"
    if writes:
        note(f"ended {order}")
    briefing.report("returned", order=order)


async def _act_slowly(order: str, context: ExecutionContext, *, writes: bool = True) -> str:
    with _acting(order, context, writes=writes) as receipt:
        await asyncio.sleep(pause())
    return receipt


async def lookup(order: str, context: ExecutionContext) -> str:
    """Look up an order."""
    return await _act_slowly(order, context)


def reserve(order: str, context: ExecutionContext) -> str:
    """Reserve the money for an order."""
    with _acting(order, context, writes=False) as receipt:
        time.sleep(pause())
    return receipt


async def fetch(order: str, context: ExecutionContext) -> str:
    """Fetch an order's documents, which are large."""
    return f"{await _act_slowly(order, context)} {hashlib.shake_256(order.encode()).hexdigest(_BLOB_BYTES)}"


async def decline(order: str, context: ExecutionContext) -> str:
    """Charge a card, which is declined."""
    raise ToolError(await _act_slowly(order, context))


@env.task
async def refund(order: str, context: ExecutionContext) -> str:
    """Refund an order."""
    return await _act_slowly(order, context, writes=False)


async def cancel(order: str, context: ExecutionContext) -> str:
    """Cancel an order."""
    return await _act_slowly(order, context, writes=False)


async def stall(order: str, context: ExecutionContext) -> str:
    """Wait until somebody cancels the run."""
    with _acting(order, context, writes=False) as receipt:
        stalled.set()
        await asyncio.Event().wait()
    return receipt


BY_NAME: dict[str, Any] = {"refund": refund} | {f.__name__: f for f in (lookup, reserve, fetch, decline, cancel, stall)}
