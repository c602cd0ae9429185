"""The list of runs, and one run's page with its actions."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from markupsafe import Markup

from .._api import (
    Budget,
    BudgetExceededError,
    ConfigError,
    NotFoundError,
    RunCancelledError,
    RunFailedError,
    RunInfo,
    Runs,
    RunStatus,
)
from . import _stream
from ._access import ChangeableRun, Reader, Viewer, VisibleRun
from ._html import age, render, url
from ._labels import key_with_two_values, split_labels

router = APIRouter(include_in_schema=False)

_PAGE_SIZE = 50
_LIMITS = ("cost", "tokens", "turns")


@router.get("/runs")
async def list_page(
    request: Request,
    viewer: Reader,
    label: Annotated[list[str], Query(default_factory=list)],
    status: str = "",
    q: str = "",
    after: str = "",
) -> Response:
    labels = [one for one in label if one]
    problems: dict[str, str] = {}
    runs: list[RunInfo] = []
    code = 400
    if q:
        try:
            return _to_run(request, await viewer.find(q))
        except (NotFoundError, ConfigError) as error:
            problems["q"], code = str(error), 404 if isinstance(error, NotFoundError) else 400
    if status and status not in tuple(RunStatus):
        problems["status"] = f"There is no status {status!r}. Choose one from the list."
    try:
        pairs = split_labels(labels)
        if "status" not in problems and not key_with_two_values(pairs):
            runs = await viewer.list(
                status=status or None, labels=dict(pairs), limit=_PAGE_SIZE + 1, after=after or None
            )
    except ConfigError as error:
        problems["label"] = str(error)
    return render(
        request,
        "runs.html.jinja",
        code if problems else 200,
        viewer=viewer,
        runs=runs[:_PAGE_SIZE],
        has_more=len(runs) > _PAGE_SIZE,
        statuses=list(RunStatus),
        filters={"status": status, "label": labels},
        q=q,
        after=after,
        problems=problems,
    )


@router.get("/run")
async def run_page(request: Request, viewer: Reader, run: VisibleRun, seen: str = "") -> Response:
    """`seen` is the version that an open page shows. If that is still current, the run is not drawn again."""
    if seen == _version(run):
        return Response(status_code=204)
    return await _draw(request, viewer, run)


@router.get("/run/events")
async def events(request: Request, viewer: Reader, run: VisibleRun) -> Response:
    return await _stream.events(request, viewer, run.id)


@router.get("/run/download")
async def download(viewer: Reader, run: VisibleRun) -> Response:
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", run.id)[:100].strip("-") or "run"
    headers = {"Content-Disposition": f'attachment; filename="{name}.jsonl"'}
    return Response(await viewer.export(run.id), media_type="application/x-ndjson", headers=headers)


@router.post("/run/cancel")
async def cancel(request: Request, viewer: Reader, run: ChangeableRun) -> Response:
    reason = str((await request.form()).get("reason", "")).strip()
    run = await viewer.shown_run(await viewer.runs.cancel(run.id, reason=reason or None, by=viewer.user.name))
    if run.status is RunStatus.FINISHED:
        return await _draw(request, viewer, run, 409, notice="This run had already finished, so it was not cancelled.")
    return _to_run(request, run.id)


@router.post("/run/retry")
async def retry(request: Request, viewer: Reader, run: ChangeableRun) -> Response:
    budget = None
    if run.budget and _is_over_budget(run):
        form = await request.form()
        typed = {name: str(form.get(name, "")).strip() for name in _limits(run.budget)}
        budget, problems = _larger_budget(run.budget, typed)
        if problems:
            return await _draw(request, viewer, run, 400, typed=typed, problems=problems)
    try:
        await viewer.runs.retry(run.id, budget=budget, by=viewer.user.name)
    except (ConfigError, RunCancelledError) as error:
        return await _draw(request, viewer, await viewer.get(run.id), 409, notice=str(error))
    return _to_run(request, run.id)


def _to_run(request: Request, run_id: str) -> Response:
    return RedirectResponse(url(request, "/run", id=run_id), 303)


async def _draw(request: Request, viewer: Viewer, run: RunInfo, status: int = 200, **values: Any) -> Response:
    """Draw a run. The timeline is read after `run`, so it has every event up to `run.updated`."""
    return render(
        request,
        "run.html.jinja",
        status,
        viewer=viewer,
        run=run,
        version=_version(run),
        timeline=Markup(await viewer.runs.report(run.id, fragment=True)),
        ending=await _why_it_ended(viewer.runs, run),
        limits=_limits(run.budget) if run.budget else {},
        is_over_budget=_is_over_budget(run),
        **values,
    )


def _version(run: RunInfo) -> str:
    """A text that changes when the page would. It has the age, so that an idle run does not stay "just now"."""
    return f"{run.updated.timestamp()}-{run.status}-{run.usage.requests}-{len(run.waits)}-{age(run.updated)}"


async def _why_it_ended(runs: Runs, run: RunInfo) -> str | None:
    if run.status not in (RunStatus.FAILED, RunStatus.CANCELLED):
        return None
    try:
        await runs.result(run.id, timeout=0)
    except (RunCancelledError, RunFailedError, BudgetExceededError) as error:
        return error._reason  # The page has the id and a button, so it needs no more of the message.
    except TimeoutError:  # Somebody has just retried it.
        pass
    return run.error


def _is_over_budget(run: RunInfo) -> bool:
    return run.status is RunStatus.FAILED and run.error == BudgetExceededError.__name__


def _limits(budget: Budget) -> dict[str, float]:
    return {name: limit for name in _LIMITS if (limit := getattr(budget, name)) is not None}


def _larger_budget(old: Budget, typed: Mapping[str, str]) -> tuple[Budget, dict[str, str]]:
    """Return the budget with the typed limits, and what is wrong with each field."""
    limits: dict[str, Any] = {}
    problems: dict[str, str] = {}
    for name, text in typed.items():
        try:
            limits[name] = float(text.removeprefix("$")) if name == "cost" else int(text)
        except ValueError:
            limits[name] = -1
        if not 0 <= limits[name] < math.inf:
            problems[name] = "Enter an amount, such as 2.50." if name == "cost" else "Enter a whole number, such as 20."
    if not problems and all(limit <= getattr(old, name) for name, limit in limits.items()):
        problems = dict.fromkeys(limits, "Raise a limit, or the run would stop again at once.")
    return old if problems else dataclasses.replace(old, **limits), problems
