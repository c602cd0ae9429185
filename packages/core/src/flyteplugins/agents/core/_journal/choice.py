"""Which store the current code uses."""

from .._errors import ConfigError
from .._flyte.context import current_task
from .protocol import Store
from .sqlite import SqliteJournal


def current_store() -> Store:
    task = current_task()
    if task and task.on_cluster:
        raise ConfigError(
            "This release records runs only on one machine, and a cluster worker's disk is lost with the worker. "
            "Run locally, or pass durable=False."
        )
    return SqliteJournal()
