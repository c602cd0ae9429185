"""A run's events as server-sent events. They are read from the store only as fast as the client takes them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from fastapi import HTTPException, Request, Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from .._api import AgentError, AgentEvent
from ._access import Viewer
from ._json import dumps

MAX_STREAMS = 200
_LONGEST_STREAM_SECONDS = 600  # The client then comes back with its cursor, and is authenticated again.
_SECONDS_TO_TAKE_AN_EVENT = 30
_SECONDS_TO_REFUSE = 0.5  # How long the response is held back, so that a wrong cursor gets a status of its own.


async def events(request: Request, viewer: Viewer, run_id: str) -> Response:
    after = request.headers.get("last-event-id") or request.query_params.get("after") or None
    return _Stream(viewer.watch(run_id, after), request.app.state.streams)


class _Stream(Response):
    """An event stream. It counts among the `open_streams` only while it is being sent, so its slot cannot leak."""

    def __init__(self, watched: AsyncGenerator[AgentEvent, None], open_streams: set[object]) -> None:
        super().__init__()
        self._watched = watched
        self._open_streams = open_streams
        self._next = asyncio.Queue[AgentEvent | Exception | None](maxsize=1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(self._open_streams) >= MAX_STREAMS:
            raise HTTPException(503, "Too many streams are open. Try again soon.", headers={"Retry-After": "5"})
        self._open_streams.add(self)
        reading = asyncio.ensure_future(self._read())
        try:
            response = await self._response()
            with contextlib.suppress(TimeoutError):  # The client has stopped reading.
                await response(scope, receive, send)
        finally:
            self._open_streams.discard(self)
            reading.cancel()
            await asyncio.wait([reading])

    async def _read(self) -> None:
        try:
            async with contextlib.aclosing(self._watched):
                async for event in self._watched:
                    await self._next.put(event)
        except Exception as error:  # noqa: BLE001 - raised again where the queue is read
            await self._next.put(error)
        else:
            await self._next.put(None)

    async def _response(self) -> Response:
        first: list[AgentEvent] = []
        with contextlib.suppress(TimeoutError):
            if (event := await self._take(_SECONDS_TO_REFUSE)) is None:
                return Response(status_code=204)  # This tells a browser not to connect again.
            first.append(event)
        return EventSourceResponse(self._messages(first), send_timeout=_SECONDS_TO_TAKE_AN_EVENT)

    async def _messages(self, first: list[AgentEvent]) -> AsyncIterator[ServerSentEvent]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _LONGEST_STREAM_SECONDS
        # If the store fails or the run is deleted, the stream ends. The client hears why when it connects again.
        with contextlib.suppress(TimeoutError, AgentError):
            while loop.time() < deadline and (
                event := first.pop() if first else await self._take(deadline - loop.time())
            ):
                yield ServerSentEvent(dumps(event), event=event.type, id=event.cursor)

    async def _take(self, seconds: float) -> AgentEvent | None:
        async with asyncio.timeout(seconds):
            taken = await self._next.get()
        if isinstance(taken, Exception):
            raise taken
        return taken
