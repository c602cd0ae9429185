"""Routes a request to its wire, runs the script and records the exchange."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from ._anthropic import Anthropic
from ._chat import Chat
from ._gemini import Gemini
from ._http import Request, Server
from ._responses import Compaction, Responses, Store
from ._transcript import parse_object
from ._types import Exchange, Failure, Hangup, Json, Reply, Script
from ._wire import INPUT_TOKENS, OUTPUT_TOKENS, Answer, Event, Wire

_GEMINI_PATH = re.compile(r"/v1(?:beta)?/models/(?P<model>.+):(?P<method>generateContent|streamGenerateContent)")


class _ScriptError(Exception):
    """The test's own code raised, and the provider has kept the exception."""


class ScriptedProvider:
    """Serves OpenAI Responses and Chat Completions, Anthropic Messages and Gemini on loopback, inside `with`.

    `script` is called on a server thread for each request that passes the provider's checks. An exception from it,
    other than `Hangup`, gives the client a 500 and is raised again when the block ends.

    Attributes:
        url: `http://127.0.0.1:PORT`. OpenAI clients need `/v1` added.
        exchanges: Every model request, in order of arrival.
        refused: The message of each 4xx that the provider's own checks gave.
    """

    url: str

    def __init__(self, script: Script) -> None:
        self.script = script
        self.exchanges: list[Exchange] = []
        self.refused: list[str] = []
        self._store = Store()
        self._times_answered: Counter[str] = Counter()
        self._errors: list[BaseException] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._server: Server | None = Server(self._respond)
        self.url = f"http://127.0.0.1:{self._server.port}"
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()
        if self._errors:
            raise self._errors[0]

    @property
    def answered(self) -> list[Exchange]:
        """The exchanges that were answered in full."""
        return [exchange for exchange in self.exchanges if exchange.reply is not None]

    def stop(self) -> None:
        """Stop listening."""
        server, self._server = self._server, None
        if server:
            server.stop()

    def forget(self) -> None:
        """Drop every stored response and item, as a provider does when they expire."""
        self._store = Store()

    def _respond(self, request: Request) -> None:
        path = request.path.partition("?")[0]
        wire = self._wire(path, parse_object(request.body)) if request.command == "POST" else None
        if wire is not None:
            self._exchange(request, wire)
        elif path == "/v1/files":  # The id ends as a file name does, which is how a later request reveals the type.
            name = hashlib.sha256(request.body.partition(b"%PDF")[2].partition(b"%%EOF")[0]).hexdigest()[:12]
            facts = {"object": "file", "bytes": 0, "created_at": 0, "filename": "", "status": "processed"}
            request.send(200, _encode({"id": f"file-{name}.pdf", "purpose": "assistants", **facts}))
        elif path == "/v1/messages/count_tokens":
            request.send(200, _encode({"input_tokens": INPUT_TOKENS}))
        else:
            request.send(404, _encode({"error": {"message": f"No route for {request.command} {path}."}}))

    def _wire(self, path: str, body: Json) -> Wire | None:
        if path == "/v1/responses":
            return Responses(body, self._store)
        if path == "/v1/responses/compact":
            return Compaction(body, self._store)
        if path == "/v1/chat/completions":
            return Chat(body)
        if path == "/v1/messages":
            return Anthropic(body)
        if route := _GEMINI_PATH.fullmatch(path):
            return Gemini(body, model=route["model"], streamed=route["method"] == "streamGenerateContent")
        return None

    def _exchange(self, request: Request, wire: Wire) -> None:
        exchange = self._receive(request, wire)
        if refusal := wire.transcript.refusal:
            self.refused.append(refusal.message)
            _fail(request, wire, exchange, refusal)
            return
        try:
            with self._guard():
                outcome = self.script(exchange.conversation)
                if not isinstance(outcome, Failure):
                    answer = Answer.of(outcome, exchange.conversation.nonce, wire.transcript.full_names)
            if isinstance(outcome, Failure):
                _fail(request, wire, exchange, outcome)
            else:
                self._answer(request, wire, exchange, outcome, answer)
        except Hangup:
            request.hang_up()
        except _ScriptError as error:
            if exchange.status:
                request.hang_up()
            else:
                _fail(request, wire, exchange, Failure(500, f"The script raised {error.__cause__!r}."))

    def _receive(self, request: Request, wire: Wire) -> Exchange:
        transcript = wire.transcript
        if not wire.body:
            transcript.refuse("The body must be a JSON object with the request's fields.")
        try:
            wire.read()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            transcript.refuse(f"Malformed request: {error!r}.")
        transcript.finish()
        identity = transcript.identity()
        headers = {name.lower(): value for name, value in request.headers.items()}
        with self._lock:
            nonce = hashlib.sha256(f"{self._times_answered[identity]} {identity}".encode()).hexdigest()[:12]
            conversation = transcript.conversation(
                wire=wire.name, model=wire.model, streamed=wire.streamed, nonce=nonce
            )
            exchange = Exchange(conversation=conversation, body=wire.body, headers=headers)
            self.exchanges.append(exchange)
        return exchange

    def _answer(self, request: Request, wire: Wire, exchange: Exchange, reply: Reply, answer: Answer) -> None:
        exchange.status = 200
        if reply.ignores_stream or not wire.streamed:
            if not reply.cut:
                self._complete(request, wire, exchange, reply, answer)
            request.send(200, _encode(wire.whole(answer)), cut=reply.cut)
            return
        events = list(wire.events(answer))
        if reply.cut or reply.ends_early:
            events = _first_half(events) + [event for event in events if event.is_trailer and reply.ends_early]
        chunks = [event.encode() for event in events]
        request.start_stream()
        if live := next((index + 1 for index, event in enumerate(events) if event.is_text), 0):
            request.send_chunks(*chunks[:live])
            if reply.after_first_delta:
                with self._guard():
                    reply.after_first_delta()
        if reply.cut:
            request.send_chunks(*chunks[live:])
            request.hang_up()
        elif reply.ends_early:
            request.send_chunks(*chunks[live:], b"")
        else:
            self._complete(request, wire, exchange, reply, answer)
            request.send_chunks(*chunks[live:], b"")

    def _complete(self, request: Request, wire: Wire, exchange: Exchange, reply: Reply, answer: Answer) -> None:
        """Count the request as answered. This comes before the last bytes, so a client never gets ahead of it."""
        request.require_client()
        with self._lock:
            wire.remember(answer)
            self._times_answered[wire.transcript.identity()] += 1
            exchange.input_tokens, exchange.output_tokens = INPUT_TOKENS, OUTPUT_TOKENS
            exchange.reply = reply

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Hangup:
            raise
        except BaseException as error:  # `pytest.fail` raises no `Exception`
            self._errors.append(error)
            raise _ScriptError from error


def _fail(request: Request, wire: Wire, exchange: Exchange, failure: Failure) -> None:
    exchange.status = failure.status
    request.send(failure.status, _encode(wire.error(failure)))


def _first_half(events: list[Event]) -> list[Event]:
    """The events up to the middle of the text, or of the stream if it has no text."""
    ends = [index + 1 for index, event in enumerate(events) if event.is_text]
    return events[: ends[(len(ends) - 1) // 2] if ends else len(events) // 2]


def _encode(body: Json) -> bytes:
    return json.dumps(body).encode()
