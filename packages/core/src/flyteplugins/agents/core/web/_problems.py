"""Turns an exception into a status and a sentence: JSON for the API, and a page for a person."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from .._api import (
    AgentError,
    AlreadyDecidedError,
    ConfigError,
    JournalError,
    LaunchError,
    NotFoundError,
    RunCancelledError,
    RunConflictError,
)
from .._errors import UnreadableRunError
from .._text import logger, printable, shorten
from . import _guards, _html
from ._json import AsciiJsonResponse

_STATUSES: dict[type[AgentError], int] = {
    NotFoundError: 404,
    AlreadyDecidedError: 409,
    RunCancelledError: 409,
    RunConflictError: 409,
    ConfigError: 422,
    LaunchError: 502,
}
_STORE_IS_DOWN = "The store of runs cannot be read or written just now. Try again. The server's log has the cause."
_RUN_IS_DAMAGED = "A record of this run is damaged, or is in a newer format. The server's log has the cause."
_LARGEST_BODY = 2**20
_TOO_LARGE = "This request is larger than 1 MiB, which is the limit."


def handle_in(app: FastAPI) -> None:
    for kind in (AgentError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


class BodyLimit:
    """Refuses a large body. If its length is declared, Starlette's limit alone answers without saying what it is."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = RequestBodyLimitMiddleware(app, max_body_size=_LARGEST_BODY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._app
        length = dict(scope.get("headers", ())).get(b"content-length", b"")
        if scope["type"] == "http" and length.isdigit() and int(length) > _LARGEST_BODY:
            app = await _respond(Request(scope), HTTPException(413))
        await app(scope, receive, send)


async def _respond(request: Request, error: Exception) -> Response:
    status, message = _explain(error)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    is_api = path.startswith("/api/")
    response = AsciiJsonResponse({"detail": message}, status) if is_api else _html.error_page(request, status, message)
    response.headers.update(_guards.HEADERS)  # An unexpected error is answered outside all middleware.
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, _TOO_LARGE if error.status_code == 413 else error.detail
    if isinstance(error, RequestValidationError):
        if isinstance(error.body, bytes):
            return 422, "Send the body as JSON, with the header Content-Type: application/json."
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:5])
        return 422, shorten(f"This request is not valid. {'; '.join(problems)}.", 1000)
    if isinstance(error, UnreadableRunError):  # Trying again would not help, and other runs are fine.
        logger.warning("The console cannot read a run. %s", printable(str(error)))
        return 500, _RUN_IS_DAMAGED
    if isinstance(error, JournalError):  # Its message has the store's paths.
        logger.warning("The console cannot use its store. %s", printable(str(error)))
        return 503, _STORE_IS_DOWN
    if status := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None):
        return status, str(error)
    if isinstance(error, AgentError):  # The server logs any other kind.
        logger.error("A request to the console has failed.", exc_info=error)
    return 500, "Something has gone wrong on the server. Its log has the cause."
