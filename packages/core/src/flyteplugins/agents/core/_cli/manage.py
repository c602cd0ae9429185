"""The commands that add runs to a store, and delete them."""

import dataclasses
import re
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

import rich_click as click

from flyteplugins.agents import core

from .common import (
    counted,
    find_to_change,
    json_option,
    label_option,
    on_store,
    output_option,
    print_json,
    say,
    write_file,
)

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@click.command()
@click.argument("run_id", metavar="ID")
@click.option(
    "--at", "step", metavar="STEP", required=True, help="The first step to run again: 3, turn-3, turn-3/call-1."
)
@json_option
@on_store
async def fork(store: str | None, run_id: str, step: str, as_json: bool) -> None:
    """Copy a run up to a step, and print the copy's id, to pass as run_id=."""
    runs = core.Runs(store)
    forked = await runs.fork(await runs.find(run_id), step)
    again = forked.may_run_again
    if as_json:
        print_json({"id": forked.id, "may_run_again": again})
        return
    say(forked.id)
    names = ", ".join(f"{call['tool']} ({call['step']})" for call in again)
    say(
        f"These tools may have acted, and would run again: {names}" if again else "No finished tool would run again.",
        to_stderr=True,
    )
    say(f"Run your agent with the same input and run_id={forked.id!r}.", to_stderr=True)


@click.command()
@click.argument("run_id", metavar="ID")
@output_option
@on_store
async def export(store: str | None, run_id: str, output: Path | None) -> None:
    """Write a run, with those that it started, as JSON lines."""
    runs = core.Runs(store)
    write_file(output, await runs.export(await runs.find(run_id)))


@click.command("import")
@click.argument("file", type=click.File("rb"))
@json_option
@on_store
async def import_runs(store: str | None, file: BinaryIO, as_json: bool) -> None:
    """Add an exported run to the store, whole or not at all."""
    run = await core.Runs(store).import_(file)
    if as_json:
        print_json({"id": run.id, "new": run.new})
    else:
        say(f"Imported run {run.id}." if run.new else f"Run {run.id} is there already.")


@click.command()
@click.argument("run_ids", metavar="[ID]...", nargs=-1)
@click.option("--older-than", metavar="AGE", default="0s", help="Only what has not changed for this long: 12h, 30d.")
@click.option("--unfinished", is_flag=True, help="Also delete runs that could still be resumed.")
@click.option("--rescued", is_flag=True, help="Also delete runs that hold files which a restore has rescued.")
@click.option("--memory", is_flag=True, help="Also delete all conversations.")
@click.option("--dry-run", is_flag=True, help="Only print what would be deleted.")
@json_option
@on_store
async def prune(
    store: str | None,
    run_ids: tuple[str, ...],
    older_than: str,
    unfinished: bool,
    rescued: bool,
    memory: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete finished runs: all of them, or those named. Starting a deleted run again repeats its steps."""
    if not (age := re.fullmatch(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])", older_than.strip().lower())):
        raise core.ConfigError(f"--older-than takes a number and a unit, such as 90m, 12h or 30d, not {older_than!r}.")
    if memory and run_ids:
        raise core.ConfigError("--memory deletes all conversations. For one of them: flyte agents memory delete KEY")
    runs = core.Runs(store)
    # An empty prune finishes one that was killed, whose runs can no longer be found.
    finished = (await runs.prune([])).runs if run_ids and not dry_run else []
    named = []
    for prefix in (prefix for prefix in run_ids if prefix not in finished):
        try:
            named.append(await find_to_change(runs, prefix, within_word=True))  # Released scripts may rely on it.
        except core.NotFoundError:
            if not any(run_id.startswith(prefix) for run_id in finished):
                raise
    pruned = await runs.prune(
        named if run_ids else None,
        older_than=timedelta(seconds=float(age[1]) * _UNITS[age[2]]),
        unfinished=unfinished,
        rescued=rescued,
        memory=memory,
        dry_run=dry_run,
    )
    pruned = dataclasses.replace(pruned, runs=finished + pruned.runs)
    if as_json:
        print_json(vars(pruned) | {"dry_run": dry_run})
        return
    for name in (*(f"run {run_id}" for run_id in pruned.runs), *(f"memory {key!r}" for key in pruned.memory)):
        say(f"{'Would delete' if dry_run else 'Deleted'} {name}")
    reasons = "unfinished, running, recent or holding rescued files"
    say(f"Runs to delete: {len(pruned.runs)}. Spared, as {reasons}: {pruned.spared}.")
    if run_ids and pruned.spared and not unfinished and not float(age[1]):
        say("To delete a run that could still be resumed, add --unfinished.")


@click.command()
@label_option
@click.option("--dry-run", is_flag=True, help="Only print what would be erased.")
@json_option
@on_store
async def erase(store: str | None, labels: dict[str, str], dry_run: bool, as_json: bool) -> None:
    """Remove the runs that have all these labels, with what they added to memory, and leave none of their text."""
    if not labels:
        raise core.ConfigError("erase needs at least one label, such as --label customer=c7.")
    erased = await core.Runs(store).erase(labels=labels, dry_run=dry_run)
    if as_json:
        print_json(vars(erased) | {"dry_run": dry_run})
        return
    verb = "Would erase" if dry_run else "Erased"
    for run_id in erased.runs:
        say(f"{verb} run {run_id}")
    for run_id in erased.edited_runs:
        say(f"{verb} a copy of their memory in run {run_id}")
    for run_id in erased.outer_runs:
        say(f"Run {run_id} lacks the labels and is kept, but it started one of these runs and may quote it.")
    say(f"{verb} {counted(len(erased.runs), 'run')} and {counted(erased.exchanges, 'exchange')} of memory.")


COMMANDS = (fork, export, import_runs, prune, erase)
