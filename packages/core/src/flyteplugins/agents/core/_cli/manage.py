"""Adding runs to a store, and taking them out."""

import re
import time
from pathlib import Path
from typing import BinaryIO

import rich_click as click

from .._errors import ConfigError
from .._inspect import export as exports
from .._inspect import fork as forks
from .._inspect.runs import Catalogue, status
from .._journal import conversations, questions
from .._journal.protocol import Listed, Store
from .common import json_option, on_store, output_option, print_json, say, write_file

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@click.command()
@click.argument("run_id", metavar="ID")
@click.option(
    "--at", "step", metavar="STEP", required=True, help="The first step to do anew: 3, turn-3, turn-3/call-1."
)
@json_option
@on_store
async def fork(store: Store, run_id: str, step: str, as_json: bool) -> None:
    """Copy a run up to a step, and print the copy's id, to pass as run_id=."""
    made, lost = forks.fork(await (await Catalogue.of(store)).load(run_id), step)
    await store.add(made)
    again = [{"tool": entry.data["tool"], "step": entry.path} for entry in lost]
    if as_json:
        print_json({"id": made[0].id, "may_run_again": again})
        return
    say(made[0].id)
    names = ", ".join(f"{call['tool']} ({call['step']})" for call in again)
    say(
        f"These tools have finished, and would run again: {names}" if again else "No finished tool would run again.",
        aside=True,
    )
    say(f"Run your agent with the same input and run_id={made[0].id!r}.", aside=True)


@click.command()
@click.argument("run_id", metavar="ID")
@output_option
@on_store
async def export(store: Store, run_id: str, output: Path | None) -> None:
    """Write a run, with those that it started, as JSON lines."""
    write_file(output, "".join(exports.lines(await (await Catalogue.of(store)).load(run_id))))


@click.command("import")
@click.argument("file", type=click.File("rb"))
@json_option
@on_store
async def import_runs(store: Store, file: BinaryIO, as_json: bool) -> None:
    """Add an exported run to the store, whole or not at all."""
    runs = exports.parse(file.read(), file.name)
    is_new = await exports.add(store, runs)
    if as_json:
        print_json({"id": runs[0].id, "new": is_new})
    else:
        say(f"Imported run {runs[0].id}." if is_new else f"Run {runs[0].id} is there already.")


@click.command()
@click.argument("run_ids", metavar="[ID]...", nargs=-1)
@click.option("--older-than", metavar="AGE", default="0s", help="Only what has not changed for this long: 12h, 30d.")
@click.option("--unfinished", is_flag=True, help="Also runs that could still be resumed.")
@click.option("--memory", is_flag=True, help="Also conversations.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@json_option
@on_store
async def prune(
    store: Store,
    run_ids: tuple[str, ...],
    older_than: str,
    unfinished: bool,
    memory: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete finished runs: all of them, or those named. One that is started again afterwards is done again."""
    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", older_than.strip().lower())):
        raise ConfigError(f"--older-than takes a number and a unit, such as 90m, 12h or 30d, not {older_than!r}.")
    if memory and run_ids:
        raise ConfigError("--memory deletes all conversations. For one of them: flyte agents memory delete KEY")
    before, catalogue = time.time() + 0.001 - float(age[1]) * _UNITS[age[2]], await Catalogue.of(store)
    chosen = [catalogue.find(prefix) for prefix in run_ids] or catalogue.outermost
    needed = set() if unfinished else _still_needed(catalogue)
    families = [list(catalogue.family(run)) for run in chosen if run.id not in needed]
    families = [runs for runs in families if not any(run.live or run.last.time > before for run in runs)]
    gone = [run.id for runs in families for run in reversed(runs)]
    keys = await conversations.keys_before(store, before) if memory else []
    if not dry_run:
        await store.remove(gone)
        await questions.withdraw_of(store.records, set(gone))
        for key in keys:
            await conversations.delete(store, key)
    outermost, spared = [runs[0].id for runs in families], len(chosen) - len(families)
    if as_json:
        print_json({"runs": outermost, "memory": keys, "spared": spared, "dry_run": dry_run})
        return
    for name in (*(f"run {run_id}" for run_id in outermost), *(f"memory {key!r}" for key in keys)):
        say(f"{'Would delete' if dry_run else 'Deleted'} {name}")
    say(f"Runs to delete: {len(outermost)}. Spared, as unfinished, running or recent: {spared}.")


def _still_needed(catalogue: Catalogue) -> set[str]:
    """Unfinished runs, and all that a retry of one would replay on its way: what it started, and its Flyte run's."""

    def flyte_run(run: Listed) -> object:
        return run.first.data.get("task", [run.id])[0]

    open_ones = {flyte_run(run) for run in catalogue.outermost if status(run) != "finished"}
    return {member.id for run in catalogue.outermost if flyte_run(run) in open_ones for member in catalogue.family(run)}


COMMANDS = (fork, export, import_runs, prune)
