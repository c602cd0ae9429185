"""`flyte agents`. The `flyte` command imports this at start-up, so it must stay quick to import."""

import rich_click as click

from . import manage, memory, questions, runs


@click.group()
def agents() -> None:
    """Answer, inspect and manage durable agent runs."""


for _command in (*runs.COMMANDS, *manage.COMMANDS, *questions.COMMANDS, *memory.COMMANDS):
    agents.add_command(_command)
