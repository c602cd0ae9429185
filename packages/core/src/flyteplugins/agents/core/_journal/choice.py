"""Which stores the current code uses."""

import functools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .._flyte.context import TaskAttempt, current_task
from . import replay
from .protocol import Store
from .sqlite import SqliteJournal, default_home

if TYPE_CHECKING:
    from .bucket import Bucket

VARIABLE = "FLYTE_AGENTS_STORE"
_FOLDER = "flyte-agents"


class Stores:
    """The stores of the code that creates this object. Each is connected when it is first needed."""

    def __init__(self) -> None:
        self._task = current_task()
        self._url = os.environ.get(VARIABLE)
        self._home = default_home()

    @functools.cached_property
    def shared(self) -> Store:
        """For memory, answers and runs with a `run_id`. On a cluster, the project and domain share it."""
        if self._url:
            return store_at(self._url, self._task)
        if self._task and self._task.on_cluster:
            return store_at(_shared_url(self._task), self._task)
        return SqliteJournal(self._home)

    @functools.cached_property
    def of_flyte_run(self) -> Store:
        """For everything else. It differs from `shared` only on a cluster, where it lies with the Flyte run's data."""
        if self._task and self._task.on_cluster and not self._url:
            return store_at(f"{self._task.context.run_base_dir.rstrip('/')}/{_FOLDER}", self._task)
        return self.shared

    @property
    def replay(self) -> replay.ReplayJournal | None:
        return replay_store(self._url) if self._url and self._url.startswith(replay.SCHEME) else None


def store_at(url: str, task: TaskAttempt | None = None) -> Store:
    if url.startswith(replay.SCHEME):
        return replay_store(url)
    from .object_log import ClusterTask  # obstore is slow to import.
    from .objects import ObjectJournal

    if not (task and task.on_cluster):
        return ObjectJournal(_bucket(url))
    return ObjectJournal(_bucket(url), ClusterTask(f"{task.run_name}/{task.action_name}", task.context.attempt_number))


def store_or(url: str | None, default: Store) -> Store:
    """The store that an entry names, if it names one."""
    return store_at(url) if url else default


def store_flag(store: Store) -> str:
    """What a `flyte agents` command needs after it to find this store, with a leading space; or nothing."""
    return f" --store {shlex.quote(store.url)}" if store.url else ""


@functools.lru_cache(maxsize=4)
def replay_store(url: str) -> replay.ReplayJournal:
    return replay.ReplayJournal(Path(url.removeprefix(replay.SCHEME)))


@functools.lru_cache(maxsize=16)
def _bucket(url: str) -> "Bucket":
    from .bucket import Bucket

    return Bucket(url)


def _shared_url(task: TaskAttempt) -> str:
    """In the bucket of the task's raw data, where Flyte keeps its own agent memory too."""
    raw, action = urlsplit(task.context.raw_data_path.path), task.context.action
    root = f"{raw.scheme}://{raw.netloc}" if raw.netloc else task.context.run_base_dir.rstrip("/").rpartition("/")[0]
    return "/".join(filter(None, [root, _FOLDER, action.org, action.project, action.domain]))
