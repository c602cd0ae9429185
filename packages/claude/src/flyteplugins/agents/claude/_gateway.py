"""The loopback HTTP server through which the CLI reaches the provider."""

import asyncio
import contextlib
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping

import httpx2
from aiohttp import web

from flyteplugins.agents.core.adapter import Json

from . import _cli, _codec, _stream
from ._requests import RequestParser

HOST = "127.0.0.1"
# These describe one connection or one encoding of the body, and each side of the gateway has its own.
_PER_CONNECTION_HEADERS = (
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "host",
    "transfer-encoding",
)


class ProviderError(Exception):
    """A request got no complete answer. `response` is the reply for the CLI, unless its stream has begun.

    `status_code` is the provider's own HTTP status, if it sent one. Core reads it to tell a refused history.
    """

    def __init__(self, message: str, response: web.Response | None = None, status_code: int | None = None) -> None:
        super().__init__(message)
        self.response = response
        self.status_code = status_code

    @classmethod
    def refusal(cls, message: str) -> "ProviderError":
        """Return an error that the CLI does not retry."""
        return cls(message, _error(400, message))


class Exchange:
    """One request for a model's answer. The CLI gets no tool call, and no end of the answer, before `finish`.

    Its conversation calls `parse` first, which sets `body`.
    """

    def __init__(self, request: web.BaseRequest, raw: bytes, path: str, provider: httpx2.AsyncClient) -> None:
        self.headers: Mapping[str, str] = request.headers
        self.body: Json = None
        self.response: web.StreamResponse | None = None
        self._request = request
        self._raw = raw
        self._path = path
        self._provider = provider
        self._reply_headers: list[tuple[str, str]] = []
        self._blocks_sent = 0
        self._relayed: Json = None
        self._held: list[Json] = []

    def parse(self, parser: RequestParser) -> None:
        self.body = parser.parse(self._raw)

    @property
    def abandoned(self) -> bool:
        """Whether the CLI has stopped waiting."""
        return self._request.transport is None or self._request.transport.is_closing()

    async def forward(self, body: Json, on_text: Callable[[str], None]) -> Json:
        """Send `body` to the provider, and return its whole message."""
        content = self._raw if body == self.body else json.dumps(body).encode()
        try:
            async with self._provider.stream(
                "POST", self._path, content=content, headers=_forwardable_headers(self.headers.items())
            ) as reply:
                self._reply_headers = _forwardable_headers(reply.headers.multi_items(), "content-type")
                if reply.is_success and self.body.get("stream") and "json" not in reply.headers.get("content-type", ""):
                    return await self._relay(reply, on_text)
                await reply.aread()
            if not reply.is_success:
                raise ProviderError(f"API Error: {reply.status_code} {reply.text}", _copy(reply), reply.status_code)
            message = reply.json()
            on_text(_codec.to_answer(message).text)
        except (httpx2.HTTPError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise _failure(error, self._provider) from error
        return message

    async def _relay(self, reply: httpx2.Response, on_text: Callable[[str], None]) -> Json:
        events, holding, self._held = [], False, []
        async for event in _stream.events(reply):
            events.append(event)
            if event["type"] == "error":
                await self._send([event])
                raise ProviderError(f"API Error: {json.dumps(event)}")
            # The CLI starts a tool as soon as it has read the call.
            is_call = event.get("content_block", {}).get("type") == "tool_use"
            holding = holding or is_call or event["type"] in ("message_delta", "message_stop")
            # Send a ping for each event that is held back, so that the CLI can tell a slow answer from a stalled one.
            await self._send([_stream.PING if holding else event])
            self._held += [event] if holding and event["type"] != "message_stop" else []
            self._blocks_sent += not holding and event["type"] == "content_block_stop"
            if event.get("delta", {}).get("type") == "text_delta":
                on_text(event["delta"]["text"])
        self._relayed = _codec.from_events(events)
        return self._relayed

    async def finish(self, message: Json) -> None:
        """Send the CLI the rest of a message, now that it is recorded."""
        if not self.body.get("stream"):
            self.response = web.json_response(message, headers=self._reply_headers)
            return
        if message == self._relayed:  # A program that reads partial messages gets the provider's own events.
            await self._send([*self._held, {"type": "message_stop"}])
            return
        opening = [] if self.response is not None else [_codec.opening_event(message)]
        await self._send([*opening, *_codec.closing_events(message, self._blocks_sent)])

    async def begin(self, message: Json) -> None:
        """Stream the blocks of a message that was interrupted, and leave it unfinished."""
        await self._send([_codec.opening_event(message), *list(_codec.closing_events(message, 0))[:-2]])

    def fail(self, error: ProviderError) -> None:
        """Let the CLI see the failure. It is the CLI that retries, compacts or falls back on another model."""
        if self.response is None:
            self.response = error.response
        elif error.response is not None and self._request.transport:
            self._request.transport.close()

    async def _send(self, events: Iterable[Json]) -> None:
        # An answer that is being paid for is worth recording even if the CLI has hung up.
        with contextlib.suppress(ConnectionError):
            if self.response is None:
                self.response = web.StreamResponse(headers=[*self._reply_headers, ("content-type", _stream.MEDIA_TYPE)])
                await self.response.prepare(self._request)
            if not self.abandoned:
                await self.response.write(
                    "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
                )


@contextlib.asynccontextmanager
async def serving(
    provider: httpx2.AsyncClient, session_id: str, answer: Callable[[Exchange], Awaitable[None]]
) -> AsyncIterator[str]:
    """Serve one CLI: `answer` handles its model requests, and all others are forwarded. Yields the base URL."""
    prefix, handlers = f"/{secrets.token_urlsafe(24)}", set[asyncio.Future[web.StreamResponse]]()

    async def respond(request: web.BaseRequest) -> web.StreamResponse:
        given, path = request.raw_path[: len(prefix)], request.raw_path[len(prefix) :]
        if not (given.isascii() and secrets.compare_digest(given, prefix) and path.startswith("/")):
            return web.Response(status=404)
        raw = await request.content.read()
        # Programs that the CLI starts inherit its base URL. Their requests belong to a tool call, and are not turns.
        if path.partition("?")[0] != "/v1/messages" or request.headers.get(_cli.SESSION_HEADER) != session_id:
            return await _forward_unrecorded(request, raw, path, provider)
        exchange = Exchange(request, raw, path, provider)
        await answer(exchange)
        return _error(400, "The run has stopped.") if exchange.response is None else exchange.response

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        handlers.add(handler := asyncio.ensure_future(respond(request)))
        handler.add_done_callback(handlers.discard)
        return await handler

    runner = web.ServerRunner(web.Server(handle, access_log=None))
    await runner.setup()
    try:
        listener = socket.create_server((HOST, 0))
        await web.SockSite(runner, listener).start()
        yield f"http://{HOST}:{listener.getsockname()[1]}{prefix}"
    finally:
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
        await runner.cleanup()


async def _forward_unrecorded(
    request: web.BaseRequest, raw: bytes, path: str, provider: httpx2.AsyncClient
) -> web.StreamResponse:
    response, headers = None, _forwardable_headers(request.headers.items())
    try:
        async with provider.stream(request.method, path, content=raw, headers=headers) as reply:
            response = web.StreamResponse(
                status=reply.status_code, headers=_forwardable_headers(reply.headers.multi_items())
            )
            await response.prepare(request)
            async for chunk in reply.aiter_bytes():
                await response.write(chunk)
    except (httpx2.HTTPError, ConnectionError) as error:
        if response is None:
            return _error(502, str(_failure(error, provider)))
        if request.transport:
            request.transport.close()
    return response


def _forwardable_headers(headers: Iterable[tuple[str, str]], *others: str) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in (*_PER_CONNECTION_HEADERS, *others)]


def _copy(reply: httpx2.Response) -> web.Response:
    return web.Response(
        status=reply.status_code, headers=_forwardable_headers(reply.headers.multi_items()), body=reply.content
    )


def _failure(error: Exception, provider: httpx2.AsyncClient) -> ProviderError:
    message = f"No usable answer from {provider.base_url.netloc.decode()} ({type(error).__name__}: {error})"
    response = _error(502, message)
    if "CERTIFICATE_VERIFY_FAILED" in message:
        response = _error(400, f"{message} To trust a private authority, set NODE_EXTRA_CA_CERTS.")
    return ProviderError(message, response)


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"type": "error", "error": {"type": "api_error", "message": message}}, status=status)
