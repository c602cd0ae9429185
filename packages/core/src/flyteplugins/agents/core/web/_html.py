"""Renders the console's templates."""

import functools
from collections.abc import Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import humanize
import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from .._report.page import new_environment
from .._text import format_time
from ._forms import AnswerForm


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """Render a template, which also gets `request` and `url`. Pass `viewer` to show who is signed in."""
    page = _environment().get_template(template).render(request=request, url=functools.partial(url, request), **values)
    return HTMLResponse(page.encode(errors="backslashreplace"), status)


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    return render(request, "error.html.jinja", status, heading=HTTPStatus(status).phrase, message=message)


def url(request: Request, path: str, /, **query: str | int | Sequence[str] | None) -> str:
    """Return the address of one of the console's paths, wherever it is mounted. Empty parameters are left out."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
    return quote(request.scope.get("root_path", "").rstrip("/") + path) + (f"?{given}" if given else "")


def age(moment: datetime) -> str:
    """Say how far a moment is from now, as in "3 minutes ago" or "2 days from now"."""
    elapsed = datetime.now(UTC) - moment
    return "just now" if 0 <= elapsed.total_seconds() < 60 else humanize.naturaltime(elapsed)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = new_environment(jinja2.PackageLoader(__package__))
    environment.globals["answer_form"] = AnswerForm
    environment.filters |= {"age": age, "utc": lambda moment: format_time(moment.timestamp())}
    return environment
