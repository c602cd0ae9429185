"""The JSON API."""

import dataclasses
from typing import Annotated, Any
from urllib.parse import quote

import pydantic
from fastapi import APIRouter, Body, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope

from .._api import Budget, ConfigError, RunInfo, RunStatus, Wait
from . import _stream
from ._access import ChangeableRun, DecidableWait, Reader, VisibleRun
from ._json import AsciiJsonResponse
from ._labels import key_with_two_values, split_labels

MAX_LIMIT = 1000


class _Route(APIRoute):
    """An id may end in `/events`. A client then writes that slash as `%2F`, which only the raw path still shows."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        _, has_id, ending = self.path.partition("{id:path}")
        raw = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
        return (Match.NONE, {}) if has_id and not raw.endswith(ending.encode()) else super().matches(scope)


class Problem(pydantic.BaseModel):
    detail: str


class _Arguments(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class Reason(_Arguments):
    reason: str | None = None


class Retry(_Arguments):
    budget: Budget | None = None


class Answer(_Arguments):
    value: Any


class Resolution(_Arguments):
    """Give either `result`, if the call took effect, or `retry`, if it did not."""

    result: Any = None
    retry: pydantic.StrictBool = False


class Approval(_Arguments):
    """An approval has no arguments. The approver is the signed-in user, whom a request cannot override."""


router = APIRouter(prefix="/api", route_class=_Route, responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}})
documents = APIRouter(include_in_schema=False)
Labels = Annotated[list[str], Query(default_factory=list, description="KEY=VALUE. It can be given several times.")]


@documents.get("/openapi.json")
async def openapi(request: Request, _: Reader) -> Response:
    return AsciiJsonResponse(request.app.openapi() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})


@router.get("/runs", response_model=list[RunInfo])
async def list_runs(
    viewer: Reader,
    label: Labels,
    status: RunStatus | Annotated[str, pydantic.Field(max_length=0)] = "",
    limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 100,
    after: Annotated[str, Query(description="The id of the last run on the previous page.")] = "",
) -> Response:
    """A page of outermost runs, newest first."""
    if key := key_with_two_values(pairs := split_labels(label)):
        raise ConfigError(f"A run has only one value for the label {key!r}.")
    return AsciiJsonResponse(
        await viewer.list(status=status or None, labels=dict(pairs), limit=limit, after=after or None)
    )


@router.get("/runs/{id:path}/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def watch_run(request: Request, viewer: Reader, run: VisibleRun) -> Response:
    """The run's events, recorded and live. `Last-Event-ID` goes on from an event's id. 204 says that none is left."""
    return await _stream.events(request, viewer, run.id)


@router.post("/runs/{id:path}/cancel", response_model=RunInfo)
async def cancel_run(viewer: Reader, run: ChangeableRun, body: Annotated[Reason | None, Body()] = None) -> Response:
    """End a run for good. A run that has finished stays finished."""
    run = await viewer.runs.cancel(run.id, reason=body.reason if body else None, by=viewer.user.name)
    return AsciiJsonResponse(await viewer.shown_run(run))


@router.post("/runs/{id:path}/retry", response_model=RunInfo)
async def retry_run(viewer: Reader, run: ChangeableRun, body: Annotated[Retry | None, Body()] = None) -> Response:
    """Queue a failed job again. A new budget that names no key keeps that of the old one."""
    budget, key = body.budget if body else None, run.budget.key if run.budget else None
    if budget and budget.key is None:
        budget = dataclasses.replace(budget, key=key)
    if budget and budget.key != key and viewer.user.labels:
        raise HTTPException(403, "A user with a scope cannot move a run to another shared budget.")
    try:
        return AsciiJsonResponse(await viewer.runs.retry(run.id, budget=budget, by=viewer.user.name))
    except ConfigError as error:  # It is not a job, or has not failed.
        raise HTTPException(409, str(error)) from error


@router.get("/runs/{id:path}", response_model=RunInfo)
async def get_run(run: VisibleRun) -> Response:
    """One run. Percent-encode its id, slashes included."""
    return AsciiJsonResponse(run)


@router.get("/waits", response_model=list[Wait])
async def list_waits(viewer: Reader, run_id: str = "") -> Response:
    """What runs are waiting for, oldest first."""
    return AsciiJsonResponse(await viewer.waits(run_id or None))


@router.post("/waits/{id}/approve", response_model=Wait)
async def approve(viewer: Reader, wait_id: DecidableWait, _: Annotated[Approval | None, Body()] = None) -> Response:
    """Let a waiting call run."""
    wait = await viewer.runs.approve(wait_id, by=viewer.user.name)
    return AsciiJsonResponse(await viewer.shown_wait(wait))


@router.post("/waits/{id}/deny", response_model=Wait)
async def deny(viewer: Reader, wait_id: DecidableWait, body: Annotated[Reason | None, Body()] = None) -> Response:
    """Refuse a waiting call. The model is told the reason."""
    wait = await viewer.runs.deny(wait_id, reason=body.reason if body else None, by=viewer.user.name)
    return AsciiJsonResponse(await viewer.shown_wait(wait))


@router.post("/waits/{id}/answer", response_model=Wait)
async def answer(viewer: Reader, wait_id: DecidableWait, body: Answer) -> Response:
    """Answer a question. An answer that does not fit the wait's schema is refused, and the question stays open."""
    wait = await viewer.runs.answer(wait_id, body.value, by=viewer.user.name)
    return AsciiJsonResponse(await viewer.shown_wait(wait))


@router.post("/waits/{id}/resolve", response_model=Wait)
async def resolve(viewer: Reader, wait_id: DecidableWait, body: Resolution) -> Response:
    """Say what became of an interrupted call that is not retry-safe."""
    wait = await viewer.runs.resolve(wait_id, **body.model_dump(exclude_unset=True), by=viewer.user.name)
    return AsciiJsonResponse(await viewer.shown_wait(wait))
