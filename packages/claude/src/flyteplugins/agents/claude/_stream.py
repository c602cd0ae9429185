"""Read a provider's stream of events, and accept every departure from the Messages API that the CLI accepts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httpx2

from flyteplugins.agents.core.adapter import Json

MEDIA_TYPE = "text/event-stream"
PING = {"type": "ping"}

_UNNAMED = "message"
_EVENTS = (
    "content_block_delta",
    "content_block_start",
    "content_block_stop",
    "error",
    "message_delta",
    "message_start",
    "message_stop",
)
# Reading a response to its end lets the next request use the same connection.
_DRAIN_SECONDS = 1


async def events(reply: httpx2.Response) -> AsyncIterator[Json]:
    """Yield the events of one message. A ping stands for any that means nothing, and nothing follows `message_stop`.

    Raises:
        httpx2.HTTPError: The stream ended before the message did.
    """
    frames, complete, indexes = aiter(_frames(reply)), False, dict[int, int]()
    async for frame in frames:
        event = _parse(frame)
        if "index" in event:  # Some providers do not count their blocks from zero.
            event["index"] = indexes.setdefault(event["index"], len(indexes))
        yield event
        if event["type"] == "message_stop":
            with contextlib.suppress(httpx2.HTTPError, TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    async for _ in frames:
                        pass
            return
        complete = complete or (event["type"] == "message_delta" and event["delta"].get("stop_reason"))
    if not complete:
        raise httpx2.RemoteProtocolError("The stream ended before the answer did.")


def _frames(reply: httpx2.Response) -> httpx2.EventSource:
    """Split a reply into events, whatever its content type, and also if no blank line follows the last."""

    async def content() -> AsyncIterator[bytes]:
        async for chunk in reply.aiter_bytes():
            yield chunk
        yield b"\n\n"

    headers = {"content-type": f"{MEDIA_TYPE}; charset=utf-8-sig"}
    source = httpx2.Response(200, headers=headers, content=content(), request=reply.request)
    return httpx2.EventSource(source, max_event_size=None)


def _parse(frame: httpx2.ServerSentEvent) -> Json:
    try:
        data = frame.json()
    except ValueError:
        data = None
    if not isinstance(data, dict):
        if frame.event == "error":
            return {"type": "error", "error": {"type": "api_error", "message": frame.data}}
        if frame.event in _EVENTS and frame.event != "message_stop":
            raise ValueError(f"The data of a {frame.event} event is not a JSON object.")
        return {"type": "message_stop"} if frame.event == "message_stop" else PING
    kind = data.get("type", frame.event)
    if kind == _UNNAMED or frame.event not in (*_EVENTS, _UNNAMED, kind):
        return PING
    absent = [name for name in ("delta", "content_block") if data.get(name) is None]
    return {name: value for name, value in data.items() if name not in absent} | {"type": kind}
