"""Turns an exception into a status and a sentence: JSON for the API, and a page for a person."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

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
from .._text import logger, printable, shorten
from . import _guards, _html
from ._api import Json

_STATUSES: dict[type[AgentError], int] = {
    NotFoundError: 404,
    AlreadyDecidedError: 409,
    RunCancelledError: 409,
    RunConflictError: 409,
    ConfigError: 422,
    LaunchError: 502,
}
_STORE_IS_DOWN = "The store of runs cannot be read or written just now. Try again. The server's log has the cause."
_TOO_LARGE = "This request is larger than 1 MiB, which is the limit."


def handle_in(app: FastAPI) -> None:
    for kind in (AgentError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _respond)


async def _respond(request: Request, error: Exception) -> Response:
    status, message = _explain(error)
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    is_api = path.startswith("/api/")
    response = Json({"detail": message}, status) if is_api else _html.error_page(request, status, message)
    response.headers.update(_guards.HEADERS)  # An unexpected error is answered outside all middleware.
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, _TOO_LARGE if error.status_code == 413 else error.detail
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:5])
        return 422, shorten(f"This request is not valid. {'; '.join(problems)}.", 1000)
    if isinstance(error, JournalError):  # Its message has the store's paths.
        logger.warning("The console cannot use its store. %s", printable(str(error)))
        return 503, _STORE_IS_DOWN
    if status := next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), None):
        return status, str(error)
    if isinstance(error, AgentError):  # The server logs any other kind.
        logger.error("A request to the console has failed.", exc_info=error)
    return 500, "Something has gone wrong on the server. Its log has the cause."
