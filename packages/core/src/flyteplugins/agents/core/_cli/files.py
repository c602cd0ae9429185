"""The command that gets at a run's files."""

from pathlib import Path

import rich_click as click

from flyteplugins.agents import core

from .common import json_option, on_store, print_json, print_table, printable, say


@click.command()
@click.argument("run_id", metavar="ID")
@click.option(
    "--at", "step", metavar="STEP", help="A step such as turn-3/call-1, start or rescue-1. By default, the latest."
)
@click.option("--output", "-o", type=click.Path(path_type=Path), metavar="DIR", help="A new folder to write it to.")
@click.option("--diff", "show_diff", is_flag=True, help="Print what the step changed or, without --at, the whole run.")
@json_option
@on_store
async def files(
    store: str | None, run_id: str, step: str | None, output: Path | None, show_diff: bool, as_json: bool
) -> None:
    """List the files that a run changed, print their changes, or write its folder as it was."""
    if as_json and (output or show_diff):
        raise core.ConfigError("--json is for the list of changed files. Leave out --output and --diff.")
    if step and not (output or show_diff):
        raise core.ConfigError("--at needs --output DIR to write the folder, or --diff to print the step's changes.")
    runs = core.Runs(store)
    run_id = await runs.find(run_id)
    if output:
        await runs.write_files(run_id, output, at=step)
        say(f"Wrote {output}", to_stderr=True)
    if show_diff:
        for line in (await runs.diff_files(run_id, at=step)).split("\n")[:-1]:
            click.echo("\t".join(map(printable, line.split("\t"))))
    if output or show_diff:
        return
    changed = await runs.files(run_id)
    if as_json:
        print_json(changed)
    elif changed:
        print_table(
            ("Step", "Change", "File"), ((at, how, path) for at in changed for path, how in changed[at].items())
        )
    else:
        say("The run has changed no file.")


COMMANDS = (files,)
