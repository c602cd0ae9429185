"""Which store the current code uses."""

import functools
import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .._flyte.context import TaskAttempt, current_task
from .protocol import Store
from .sqlite import SqliteJournal

if TYPE_CHECKING:
    from .bucket import Bucket

VARIABLE = "FLYTE_AGENTS_STORE"
_FOLDER = "flyte-agents"


def current_store(*, shared: bool = True) -> Store:
    """On a cluster, the store that the project and domain share, or else the Flyte run's own."""
    task = current_task()
    if url := os.environ.get(VARIABLE):
        return store_at(url, task)
    if task and task.on_cluster:
        return store_at(_shared_root(task) if shared else f"{task.context.run_base_dir.rstrip('/')}/{_FOLDER}", task)
    return SqliteJournal()


def store_at(url: str, task: TaskAttempt | None = None) -> Store:
    from .objects import ObjectJournal

    if task is None:
        return ObjectJournal(_bucket(url))
    return ObjectJournal(_bucket(url), f"{task.run_name}/{task.action_name}", task.context.attempt_number)


@functools.lru_cache(maxsize=16)
def _bucket(url: str) -> "Bucket":
    from .bucket import Bucket

    return Bucket(url)


def _shared_root(task: TaskAttempt) -> str:
    """In the bucket of the task's raw data, where Flyte keeps its own agent memory too."""
    raw, action = urlsplit(task.context.raw_data_path.path), task.context.action
    root = f"{raw.scheme}://{raw.netloc}" if raw.netloc else task.context.run_base_dir.rstrip("/").rpartition("/")[0]
    return "/".join(filter(None, [root, _FOLDER, action.org, action.project, action.domain]))
