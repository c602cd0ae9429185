"""`flyte agents`. The `flyte` command imports this at start-up, so nothing here may import the run machinery."""

import rich_click as click

from . import memory, questions


@click.group()
def agents() -> None:
    """Answer, inspect and manage durable agent runs."""


for _command in (*questions.COMMANDS, *memory.COMMANDS):
    agents.add_command(_command)
