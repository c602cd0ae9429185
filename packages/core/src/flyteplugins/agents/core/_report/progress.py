"""Forwards our events to Flyte's `agent_progress_cb`, in Flyte's own format."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from .._codec import dumps, jsonable
from .._events import AgentEvent, Listener
from .._text import logger, shorten

_MAX_RESULT_LENGTH = 500


@contextlib.asynccontextmanager
async def progress() -> AsyncIterator[tuple[Listener, ...]]:
    """Give a listener that passes events to the callback in order, or no listener if there is no callback.

    Leaving the block waits until every event has been delivered.
    """
    flyte_agents: Any = sys.modules.get("flyte.ai.agents")  # If it has not been imported, no callback is set.
    if not (callback := flyte_agents and flyte_agents.agent_progress_cb.get()):
        yield ()
        return
    loop, queue, starts = asyncio.get_running_loop(), asyncio.Queue[AgentEvent | None](), dict[str, float]()

    def put(event: AgentEvent | None) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, event)

    async def deliver() -> None:
        while event := await queue.get():
            for kind, data in _to_flyte_events(event, starts.setdefault(event.run_id, event.time)):
                try:
                    await callback(
                        flyte_agents.AgentEvent(kind, data | {"replayed": event.replayed}, event.agent, event.run_id)
                    )
                except Exception:  # noqa: BLE001 - watching a run must not break it
                    logger.exception("agent_progress_cb failed on a %s event; the run goes on.", kind)

    delivering = asyncio.ensure_future(deliver())
    try:
        yield (put,)
    finally:
        put(None)
        await delivering


def _to_flyte_events(event: AgentEvent, started: float) -> Iterator[tuple[str, dict[str, Any]]]:
    data = event.data
    match event.type:
        case "agent_start":
            yield event.type, {"name": event.agent}
        case "turn_end":
            yield "message", {"role": "assistant", "content": data["text"]}
            calls = len(data["calls"])
            yield event.type, {"turn": data["turn"], "had_tool_calls": bool(calls), "tool_count": calls}
        case "tool_end":
            text = data["result"] if isinstance(data["result"], str) else dumps(jsonable(data["result"]))
            yield event.type, {"tool": data["tool"], "result": shorten(text, _MAX_RESULT_LENGTH)}
        case "agent_end":
            elapsed = round((event.time - started) * 1000)
            yield (
                event.type,
                {"turns": data["usage"].requests, "elapsed_ms": elapsed, "error": str(data.get("error", ""))},
            )
        case "turn_start" | "tool_start" | "tool_error" | "approval_request" | "approval_decision":
            yield event.type, dict(data)
