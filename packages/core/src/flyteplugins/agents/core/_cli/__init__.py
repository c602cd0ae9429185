"""`flyte agents`. The `flyte` command imports this at start-up, so it must stay quick to import."""

import rich_click as click

from . import files, jobs, manage, memory, questions, runs, ui, watch


@click.group()
def agents() -> None:
    """Run, answer, inspect and manage durable agent runs."""


for _command in (
    *runs.COMMANDS,
    *watch.COMMANDS,
    *ui.COMMANDS,
    *jobs.COMMANDS,
    *files.COMMANDS,
    *manage.COMMANDS,
    *questions.COMMANDS,
    *memory.COMMANDS,
):
    agents.add_command(_command)
