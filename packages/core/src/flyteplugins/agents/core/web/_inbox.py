"""The inbox: what runs are waiting for, and the forms that settle it."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse

from .._api import AlreadyDecidedError, ConfigError, NotFoundError, Wait
from ._access import DecidableWait, Reader, Viewer
from ._forms import AnswerForm, Typed
from ._html import render
from ._origins import Origin, Origins

router = APIRouter(include_in_schema=False)

_PAGE_SIZE = 20


@router.get("/")
async def inbox(request: Request, viewer: Reader, after: str = "", wait: str = "") -> HTMLResponse:
    """Show a page of open waits. With `wait`, show that one, or what has become of it."""
    if wait:
        return await _show(request, viewer, wait)
    waits = [one for one in await viewer.waits() if one.kind != "sleep"]
    rest = [one for one in waits if _position(one) > after]
    shown = rest[:_PAGE_SIZE]
    origins = await asyncio.gather(*(_origin(request, viewer, one) for one in shown))
    return render(
        request,
        "inbox.html.jinja",
        viewer=viewer,
        cards=list(zip(shown, origins, strict=True)),
        total=len(waits),
        skipped=len(waits) - len(rest),
        next_page=_position(shown[-1]) if len(rest) > len(shown) else None,
        has_runs=bool(waits or await viewer.list(limit=1)),
    )


@router.post("/waits/{id}/approve")
async def approve(request: Request, viewer: Reader, wait_id: DecidableWait) -> HTMLResponse:
    return await _settle(request, viewer, wait_id, viewer.runs.approve(wait_id, by=viewer.user.name), "approved")


@router.post("/waits/{id}/deny")
async def deny(request: Request, viewer: Reader, wait_id: DecidableWait) -> HTMLResponse:
    reason = _text(await _typed(request), "reason") or None
    denial = viewer.runs.deny(wait_id, reason=reason, by=viewer.user.name)
    return await _settle(request, viewer, wait_id, denial, "denied", reason)


@router.post("/waits/{id}/answer")
async def answer(request: Request, viewer: Reader, wait_id: DecidableWait) -> HTMLResponse:
    typed = await _typed(request)
    if (wait := await _open_wait(viewer, wait_id)) is None:
        return await _show_gone(request, viewer, wait_id, 409)
    if wait.kind != "question":
        raise ConfigError(f"Request {wait_id} is not a question.")
    form = AnswerForm(wait, typed)
    if "add" in typed:
        return await _show_open(request, viewer, wait, form=form)
    if form.check():
        try:
            answering = viewer.runs.answer(wait_id, form.root.value, by=viewer.user.name)
            return await _settle(request, viewer, wait_id, answering, "answered")
        except ConfigError as error:
            form.root.problem = str(error)
    return await _show_open(request, viewer, wait, 422, form=form)


@router.post("/waits/{id}/resolve")
async def resolve(request: Request, viewer: Reader, wait_id: DecidableWait) -> HTMLResponse:
    typed, by = await _typed(request), viewer.user.name
    if _text(typed, "retry") == "true":
        resolving = viewer.runs.resolve(wait_id, retry=True, by=by)
    elif result := _text(typed, "result"):
        resolving = viewer.runs.resolve(wait_id, result=result, by=by)
    elif wait := await _open_wait(viewer, wait_id):
        return await _show_open(request, viewer, wait, 422, problem="Say what happened. The agent gets this text.")
    else:
        return await _show_gone(request, viewer, wait_id, 409)
    return await _settle(request, viewer, wait_id, resolving, "resolved")


async def _settle(
    request: Request, viewer: Viewer, wait_id: str, settling: Awaitable[Wait], outcome: str, reason: str | None = None
) -> HTMLResponse:
    try:
        wait = await settling
    except AlreadyDecidedError as error:
        return await _show_gone(request, viewer, wait_id, 409, str(error))
    decision = {"outcome": outcome, "by": viewer.user.name, "reason": reason}
    return render(request, "one_wait.html.jinja", viewer=viewer, wait_id=wait.id, decision=decision, is_own=True)


async def _show(request: Request, viewer: Viewer, wait_id: str) -> HTMLResponse:
    await viewer.check_wait(wait_id)
    if wait := await _open_wait(viewer, wait_id):
        return await _show_open(request, viewer, wait)
    return await _show_gone(request, viewer, wait_id, 200)


async def _show_open(request: Request, viewer: Viewer, wait: Wait, status: int = 200, **values: Any) -> HTMLResponse:
    origin = await _origin(request, viewer, wait)
    return render(request, "one_wait.html.jinja", status, viewer=viewer, wait=wait, origin=origin, **values)


async def _show_gone(request: Request, viewer: Viewer, wait_id: str, status: int, message: str = "") -> HTMLResponse:
    if (decision := await viewer.runs.decision(wait_id)) is None and not message:
        raise HTTPException(404, "No run is waiting for this request. It may have expired, or its run was cancelled.")
    values = {"wait_id": wait_id, "decision": decision, "message": message, "is_late": status == 409}
    return render(request, "one_wait.html.jinja", status, viewer=viewer, **values)


async def _open_wait(viewer: Viewer, wait_id: str) -> Wait | None:
    if await viewer.runs.decision(wait_id):
        return None
    waits = None
    with contextlib.suppress(NotFoundError):  # If its run's log is elsewhere, only the whole list has it.
        waits = await viewer.waits(await viewer.runs.asked_by(wait_id))
    waits = await viewer.waits() if waits is None else waits
    return next((wait for wait in waits if wait.id == wait_id and wait.kind != "sleep"), None)


async def _origin(request: Request, viewer: Viewer, wait: Wait) -> Origin:
    origins: Origins = request.app.state.origins
    return await origins.of(wait, viewer)


def _position(wait: Wait) -> str:
    """A text that sorts as the inbox does, so that a page's address holds while earlier waits are settled."""
    return f"{wait.since:%Y%m%dT%H%M%S.%f}-{wait.id}"


async def _typed(request: Request) -> Typed:
    async with request.form(max_files=0) as form:
        return {name: [value for value in form.getlist(name) if isinstance(value, str)] for name in form}


def _text(typed: Typed, name: str) -> str:
    return next(iter(typed.get(name, ())), "").strip()
