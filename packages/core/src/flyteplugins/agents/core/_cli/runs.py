"""The commands that list, show and compare runs."""

import shlex
from pathlib import Path
from typing import Any

import rich_click as click

from flyteplugins.agents import core

from .common import (
    compact,
    counted,
    format_time,
    how_to_settle,
    json_option,
    label_option,
    on_store,
    output_option,
    print_json,
    print_table,
    say,
    wait_as_json,
    write_file,
)

_PAGE_SIZE = 100
_MAX_VALUE_LENGTH = 300


@click.command("list")
@click.option("--all", "nested", is_flag=True, help="Also list the runs that other runs started.")
@click.option("--status", metavar="STATUS", help="queued, running, waiting, unfinished, failed, finished or cancelled.")
@click.option(
    "--limit", type=click.IntRange(min=1), help=f"How many runs to list. By default {_PAGE_SIZE}, or all with --json."
)
@click.option("--after", metavar="ID", help="Start after this run: the last one on the previous page.")
@label_option
@json_option
@on_store
async def list_runs(
    store: str | None,
    nested: bool,
    status: str | None,
    limit: int | None,
    after: str | None,
    labels: dict[str, str],
    as_json: bool,
) -> None:
    """List the recorded runs, newest first."""
    if status is not None and (status := status.lower()) not in tuple(core.RunStatus):
        raise core.ConfigError(f"--status takes one of {', '.join(core.RunStatus)}, not {status!r}.")
    runs, limit = core.Runs(store), limit or (None if as_json else _PAGE_SIZE)
    page = await runs.list(
        status=status, labels=labels, limit=limit, after=after and await runs.find(after), nested=nested
    )
    if as_json:
        print_json([_as_json(run) for run in page])
    elif page:
        rows = ([run.id, run.agent, run.sdk, run.status, format_time(run.updated)] for run in page)
        print_table(["ID", "Agent", "SDK", "Status", "Updated"], rows)
        if len(page) == limit:
            say(f"There may be more. For the next page, add: --after {shlex.quote(page[-1].id)}", to_stderr=True)
    else:
        say(f"No {'such ' * bool(status or after or labels)}run is recorded in {runs.location}.")


def _as_json(run: "core.RunInfo") -> dict[str, Any]:
    times = {"started": run.started.timestamp(), "updated": run.updated.timestamp()}
    where = {"flyte_run": run.flyte_run, "parent": run.parent, "labels": run.labels}
    return {"id": run.id, "agent": run.agent, "sdk": run.sdk, "status": run.status, **times, **where}


@click.command()
@click.argument("run_id", metavar="ID")
@json_option
@on_store
async def show(store: str | None, run_id: str, as_json: bool) -> None:
    """Print a run's steps and cost, and how to resume it. The start of its ID is enough."""
    runs = core.Runs(store)
    run = await runs.get(await runs.find(run_id))
    details = await runs.describe(run.id)
    if as_json:
        print_json(_as_json(run) | details | {"questions": [wait_as_json(wait) for wait in run.waits]})
        return
    heading = f"Run {run.id} of {run.agent} ({run.sdk}): {run.status}"
    if run.error:
        heading += f" {run.error}" if run.status == "failed" else f" (its last attempt ended with {run.error})"
    say(heading)
    if run.labels:
        say("Labels: " + ", ".join(f"{key}={value}" for key, value in run.labels.items()))
    print_table(["Step", "What", "Status", "Time", "Tokens"], map(_cells, details["steps"]))
    for label, totals in (("In all", details["total"]), ("Replayed", details["replayed"])):
        steps = f"{counted(totals['turns'], 'turn')}, {counted(totals['calls'], 'call')}"
        say(f"{label}: {steps}, {_tokens(totals):,} tokens, {totals['cost_text']}")
    for wait in run.waits:
        say(how_to_settle(wait, store))
    if details["resume"]:
        say(f"To resume: {details['resume']}")


def _cells(step: dict[str, Any]) -> list[object]:
    is_timed = step["kind"] in ("turn", "tool", "approval")
    status = step["status"] or (("replayed" if step["replayed"] else "live") if is_timed else "")
    label = step["path"] if step["kind"] in ("turn", "tool") else f"({step['kind']})"
    took = step["duration"] if is_timed and step["seconds"] else ""
    return ["  " * step["depth"] + label, f"{step['title']} {step['note'][:60]}", status, took, _tokens(step) or ""]


def _tokens(part: dict[str, Any]) -> int:
    return int(part["tokens"]["input_tokens"] + part["tokens"]["output_tokens"])


@click.command()
@click.argument("run_id", metavar="ID")
@output_option
@on_store
async def report(store: str | None, run_id: str, output: Path | None) -> None:
    """Write a run's report, as one HTML file."""
    runs = core.Runs(store)
    write_file(output, (await runs.report(await runs.find(run_id))).encode())


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
@on_store
async def diff(store: str | None, first: str, second: str, as_json: bool) -> None:
    """Compare two runs, step by step."""
    runs = core.Runs(store)
    found = await runs.diff(await runs.find(first), await runs.find(second))
    if as_json:
        print_json(found)
        return
    for step in found:
        say(f"{step['step']}: {step['status']}" + f" in {', '.join(step['changes'])}" * bool(step["changes"]))
        for part, values in step["values"].items():
            for side, text in ((side, compact(value)) for side, value in values.items()):
                more = f"... (+{len(text) - _MAX_VALUE_LENGTH:,} characters)" * (len(text) > _MAX_VALUE_LENGTH)
                say(f"  {side.upper()} {part}: {text[:_MAX_VALUE_LENGTH]}{more}")


COMMANDS = (list_runs, show, report, diff)
