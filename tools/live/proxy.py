"""A proxy on loopback that counts what reaches the server, and can kill the agent as a request arrives."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import httpx

from . import wire
from .agent import LINES

_HEADERS = ("authorization", "x-api-key", "anthropic-version", "anthropic-beta")


@dataclass(frozen=True)
class Request:
    protocol: str
    headers: dict[str, str]
    body: dict[str, Any]

    @property
    def comparable(self) -> dict[str, Any]:
        """Less `metadata`, where Claude's CLI names its process's session."""
        return {**self.body, "metadata": None}


class Proxy:
    """It sets the temperature, the token limit and the tool choice, since not every SDK can. Answers pass as is."""

    def __init__(self, base_url: str, *, temperature: float, max_tokens: int) -> None:
        self.base_url, self.temperature, self.max_tokens = base_url.rstrip("/"), temperature, max_tokens
        self.forwarded: list[Request] = []
        self.answers: list[wire.Words] = []
        self.errors: list[str] = []
        self.withheld: Request | None = None
        self._kill: tuple[int, Callable[[], None]] | None = None
        self._lock = threading.Lock()

    def kill_after(self, turns: int, kill: Callable[[], None]) -> None:
        """Withhold the request after these turns: one that was in flight at a crash is allowed to repeat."""
        self._kill = turns, kill

    def ask(self, request: Request, turn: int) -> httpx.Response:
        """Send a request to the server, uncounted."""
        settings = wire.settings(
            request.protocol, call=turn < LINES, temperature=self.temperature, max_tokens=self.max_tokens
        )
        url, body = f"{self.base_url}/{request.protocol}", request.body | settings
        if turn > LINES:  # The server ignored a tool choice of none, as llama.cpp does on Messages.
            body = {name: value for name, value in body.items() if name not in ("tools", "tool_choice")}
        response = httpx.post(url, json=body, headers=request.headers, timeout=300, trust_env=False)
        if not response.is_success:
            raise httpx.HTTPError(f"status {response.status_code}, {response.text[:500]}")
        return response

    def _answer(self, request: Request) -> tuple[int, str, bytes] | None:
        with self._lock:
            if self._kill and len(self.answers) == self._kill[0]:
                (_, kill), self._kill, self.withheld = self._kill, None, request
                kill()
                return None
            self.forwarded.append(request)
            try:
                response = self.ask(request, len(self.answers))
                self.answers.append(wire.read(request.protocol, response.content))
            except (httpx.HTTPError, ValueError) as error:
                self.errors.append(f"/{request.protocol}: {error}")
                # A status that no SDK retries.
                return 400, "application/json", b'{"error": {"message": "The server failed."}}'
            return 200, response.headers.get("content-type", "application/json"), response.content

    @contextlib.contextmanager
    def serving(self) -> Iterator[str]:
        """Gives the proxy's URL."""
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                protocol = self.path.partition("?")[0].removeprefix("/v1/")
                content = self.rfile.read(int(self.headers.get("content-length", 0)))
                headers = {name: self.headers[name] for name in _HEADERS if name in self.headers}
                if protocol not in (wire.CHAT, wire.RESPONSES, wire.MESSAGES):
                    self.send_error(404)
                elif reply := answer(Request(protocol, headers, json.loads(content))):
                    status, content_type, body = reply
                    self.send_response(status)
                    self.send_header("content-type", content_type)
                    self.send_header("content-length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                pass

        with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_address[1]}"
            finally:
                server.shutdown()
