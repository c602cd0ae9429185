"""Which stores the current code uses."""

import functools
import os
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from .._errors import ConfigError
from .._flyte.context import PROCESS_STARTED, TaskAttempt, current_task, is_in_app
from .._flyte.private import scope_of_client
from . import replay
from .bucket import Bucket, folder_at
from .object_log import ClusterTask
from .objects import ObjectJournal
from .protocol import Store
from .sqlite import SqliteJournal, default_home

VARIABLE = "FLYTE_AGENTS_STORE"
_FOLDER = "flyte-agents"


class Stores:
    """The stores of the code that creates this object. Each is connected when it is first needed."""

    def __init__(self) -> None:
        self._task = current_task()
        self._url = os.environ.get(VARIABLE)
        self._home = default_home()
        # Not `cached_property`: in Python 3.11 all instances share its lock, which a forked child may inherit held.
        self._shared: Store | None = None
        self._of_flyte_run: Store | None = None

    @property
    def shared(self) -> Store:
        """For memory, answers and runs with a `run_id`. On a cluster, the project and domain share it."""
        if self._shared is None:
            url = self._url or self._default_url()
            self._shared = store_at(url, self._task) if url else SqliteJournal(self._home)
        return self._shared

    def _default_url(self) -> str | None:
        if self._task and self._task.on_cluster:
            return _shared_url(self._task)
        # Whoever sets FLYTE_AGENTS_HOME in an app has chosen its disk, which may be a volume.
        return _url_of_app() if is_in_app() and not os.environ.get("FLYTE_AGENTS_HOME") else None

    @property
    def of_flyte_run(self) -> Store:
        """For everything else. It differs from `shared` only on a cluster, where it lies with the Flyte run's data."""
        if self._of_flyte_run is None and self._task and self._task.on_cluster and not self._url:
            self._of_flyte_run = store_at(f"{self._task.original_base_dir}/{_FOLDER}", self._task)
        return self._of_flyte_run or self.shared

    @property
    def replay(self) -> replay.ReplayJournal | None:
        return replay_store(self._url) if self._url and self._url.startswith(replay.SCHEME) else None


def store_folders(stores: Stores) -> set[Path]:
    """The folders on this machine in which these stores may keep their files."""
    urls = (store.url for store in (stores.shared, stores.of_flyte_run) if store.url)
    return {folder.expanduser().resolve() for folder in (stores._home, *map(folder_at, urls)) if folder}


def store_at(url: str, task: TaskAttempt | None = None) -> Store:
    if url.startswith(replay.SCHEME):
        return replay_store(url)
    if not (task and task.on_cluster):
        return ObjectJournal(_bucket(url))
    writer = ClusterTask(f"{task.run_name}/{task.action_name}", task.context.attempt_number, PROCESS_STARTED)
    return ObjectJournal(_bucket(url), writer)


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
def _bucket(url: str) -> Bucket:
    return Bucket(url)


def _shared_url(task: TaskAttempt) -> str:
    """In the bucket of the task's raw data, where Flyte keeps its own agent memory too."""
    raw, action = urlsplit(task.context.raw_data_path.path), task.context.action
    root = f"{raw.scheme}://{raw.netloc}" if raw.netloc else task.context.run_base_dir.rstrip("/").rpartition("/")[0]
    return "/".join(filter(None, [root, _FOLDER, action.org, action.project, action.domain]))


def _url_of_app() -> str:
    """The store that the tasks of this app's project and domain share, if the backend has said enough to find it."""
    import flyte.app

    raw, scope = urlsplit(flyte.app.ctx().raw_data_path), scope_of_client()
    if not (raw.netloc and all(scope)):
        raise ConfigError(
            "This Flyte app has no store for its agents' runs, and its pod's disk is lost when the app scales down. "
            f"Set {VARIABLE} to a bucket in the env_vars= of the app and of its tasks, such as s3://BUCKET/agents."
        )
    return "/".join([f"{raw.scheme}://{raw.netloc}", _FOLDER, *scope])
