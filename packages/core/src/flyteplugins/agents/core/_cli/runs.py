"""Looking at runs."""

from pathlib import Path

import rich_click as click

from .._codec import Json, dumps
from .._inspect import diff as comparing
from .._inspect.events import timeline_of
from .._inspect.runs import Catalogue
from .._journal import questions
from .._journal.protocol import Store
from .._report.timeline import Row
from .._report.totals import Account, Totals, duration
from .._text import counted, shorten
from .._usage import counts
from .common import json_option, on_store, output_option, print_json, print_table, say, write_file


@click.command("list")
@click.option("--all", "nested", is_flag=True, help="Also the runs that other runs started.")
@json_option
@on_store
async def list_runs(store: Store, nested: bool, as_json: bool) -> None:
    """List the recorded runs, newest first."""
    catalogue = await Catalogue.of(store)
    runs = [catalogue.summary(run) for run in (catalogue.runs.values() if nested else catalogue.outermost)][::-1]
    if as_json:
        print_json(runs)
    elif runs:
        rows = ([run["id"], run["agent"], run["sdk"], run["status"], questions.moment(run["updated"])] for run in runs)
        print_table(["ID", "Agent", "SDK", "Status", "Updated"], rows)
    else:
        say(f"No run is recorded in {store.location}.")


@click.command()
@click.argument("run_id", metavar="ID")
@json_option
@on_store
async def show(store: Store, run_id: str, as_json: bool) -> None:
    """Print a run's steps and cost, and how to resume it. The start of its ID is enough."""
    catalogue = await Catalogue.of(store)
    run, runs = catalogue.find(run_id), await catalogue.load(run_id)
    timeline, summary, members = timeline_of(runs), catalogue.summary(run), {member.id for member in runs}
    account, rows = Account(timeline), list(timeline.rows())
    kinds = (questions.APPROVAL, questions.OUTCOME)
    asked = [q for kind in kinds for q in await questions.unanswered(store.records, kind) if q["run"] in members]
    resume = None if summary["status"] == "finished" or run.live else catalogue.how_to_resume(run)
    if as_json:
        more = {"attempts": timeline.attempts, "total": _totals(account.total), "replayed": _totals(account.saved)}
        print_json(summary | more | {"steps": [_step(*row) for row in rows], "questions": asked, "resume": resume})
        return
    say(f"Run {run.id} of {summary['agent']} ({summary['sdk']}): {summary['status']} {timeline.root.note}".strip())
    print_table(["Step", "What", "Status", "Time", "Tokens"], (_cells(*row) for row in rows))
    for label, totals in (("In all", account.total), ("Replayed", account.saved)):
        say(
            f"{label}: {counted(totals.turns, 'turn')}, {counted(totals.calls, 'call')}, "
            f"{totals.tokens.total_tokens:,} tokens, {totals.price}"
        )
    for question in asked:
        verb = "approve" if question["kind"] == questions.APPROVAL else "resolve"
        say(f"`{question['tool']}` needs: flyte agents {verb} {question['id']}{store.option}")
    if resume:
        say(f"To resume: {resume}")


def _totals(totals: Totals) -> Json:
    return vars(totals) | {"tokens": counts(totals.tokens)}


def _step(depth: int, row: Row) -> Json:
    return {name: part for name, part in vars(row).items() if name != "children"} | {
        "tokens": counts(row.tokens),
        "depth": depth,
    }


def _cells(depth: int, row: Row) -> list[object]:
    is_step = row.kind in ("turn", "tool", "approval")
    status = row.status or (("replayed" if row.replayed else "live") if is_step else "")
    label = row.path if row.kind in ("turn", "tool") else f"({row.kind})"
    took = duration(row.seconds) if is_step and row.seconds else ""
    return ["  " * depth + label, f"{row.title} {row.note[:60]}", status, took, row.tokens.total_tokens or ""]


@click.command()
@click.argument("run_id", metavar="ID")
@output_option
@on_store
async def report(store: Store, run_id: str, output: Path | None) -> None:
    """Write a run's report, as one HTML file."""
    from .._report import page

    catalogue = await Catalogue.of(store)
    status = catalogue.summary(catalogue.find(run_id))["status"]
    write_file(output, page.document(timeline_of(await catalogue.load(run_id)), status))


@click.command()
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@json_option
@on_store
async def diff(store: Store, first: str, second: str, as_json: bool) -> None:
    """Compare two runs, step by step."""
    catalogue = await Catalogue.of(store)
    found = list(comparing.differences((await catalogue.load(first))[0], (await catalogue.load(second))[0]))
    if as_json:
        print_json(found)
        return
    for step in found:
        say(f"{step['step']}: {step['status']}" + f" in {', '.join(step['changes'])}" * bool(step["changes"]))
        for part, values in step["values"].items():
            for side, value in values.items():
                say(f"  {side.upper()} {part}: {shorten(dumps(value), 300)}")


COMMANDS = (list_runs, show, report, diff)
