"""The console for one person on their own machine, as `flyte agents ui` serves it."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable, Iterator

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from starlette.middleware.trustedhost import TrustedHostMiddleware

from .._api import ConfigError, Runs
from .._journal.questions import operator
from ._access import User
from ._app import create_app

_LOOPBACK = "127.0.0.1"


def local_app(runs: Runs, token: str, port: int) -> FastAPI:
    """The console for whoever has `token`, from its link, its cookie or an `Authorization` header."""
    cookie, user = f"flyte-agents-{port}", User(operator(), can_decide=True)  # All ports of a host share their cookies.

    def is_token(given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), token.encode())

    async def authenticate(request: Request) -> User | None:
        if request.method == "GET" and request.url.path == "/" and is_token(request.query_params.get("token")):
            # The redirect takes the token out of the address bar.
            headers = {"Location": "/", "Set-Cookie": f"{cookie}={token}; Path=/; HttpOnly; SameSite=Lax"}
            raise HTTPException(303, "You are signed in.", headers)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        return user if is_token(bearer if scheme.lower() == "bearer" else request.cookies.get(cookie)) else None

    app = create_app(runs, authenticate=authenticate)
    app.state.how_to_sign_in = "Open the link that `flyte agents ui` has printed. It makes a new one at each start."
    # A site whose name has been pointed at loopback would otherwise count as this origin.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_LOOPBACK, "localhost"])
    return app


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the program, which ends the server by cancelling it."""
        yield


async def serve(runs: Runs, *, port: int, announce: Callable[[str], object]) -> None:
    """Serve the console on loopback until this is cancelled. `announce` gets its link. Port 0 is any free one."""
    await runs.list(limit=1)  # So that a store that cannot be used is an error here, and not on each page.
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise ConfigError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token, port = secrets.token_urlsafe(32), listener.getsockname()[1]
        # An access log would hold the token.
        settings = uvicorn.Config(
            local_app(runs, token, port), log_config=None, access_log=False, lifespan="off", ws="none"
        )
        server = _Server(settings)
        serving = asyncio.ensure_future(server.serve([listener]))
        try:
            announce(f"http://{_LOOPBACK}:{port}/?token={token}")
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            for connection in list(server.server_state.connections):  # An open stream would keep the server up.
                connection.transport.abort()
            await serving
