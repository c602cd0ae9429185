"""The Flyte task or app that the current code runs in."""

import os
import re
import time
from dataclasses import dataclass, field
from typing import Any

import flyte
import flyte.models

from .._process import PerProcess
from .private import restart_background_loop
from .recovered import first_run
from .shutdown import exit_cleanly

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A worker imports its task's module first, so this is about when its pod started.
PROCESS_STARTED = time.time()


@dataclass(frozen=True, kw_only=True)
class TaskAttempt:
    """One attempt of a Flyte task. `data` is a dict that lasts for the attempt; a retry gets a new one."""

    run_name: str
    action_name: str
    on_cluster: bool
    data: dict[str, Any]
    context: "flyte.models.TaskContext" = field(repr=False)

    @property
    def unnamed(self) -> bool:
        """Whether Flyte generated this local run's name. If so, repeating the command starts a different run."""
        return not self.on_cluster and _UUID.fullmatch(self.run_name) is not None

    @property
    def original_run_name(self) -> str:
        """The name of the Flyte run in which this action's work began. It differs after `flyte rerun --recover`."""
        return first_run(self.run_name, action=self.action_name) if self.on_cluster else self.run_name

    @property
    def original_base_dir(self) -> str:
        """The storage path of this Flyte run or, if it recovers others, of the first of them."""
        base = self.context.run_base_dir.rstrip("/")
        before, name, after = base.rpartition(f"/{self.run_name}")
        return f"{before}/{first_run(self.run_name)}{after}" if name else base


def is_in_pod() -> bool:
    """Whether a backend has started this process, or one above it, for a task or an app."""
    return "_U_RUN_BASE" in os.environ or is_in_app()


def is_in_app() -> bool:
    """An app's pod has the project that a task's has, but not the storage path of a run."""
    is_served_locally = os.environ.get("_RUN_MODE") == "local"
    return "FLYTE_INTERNAL_EXECUTION_PROJECT" in os.environ and not ("_U_RUN_BASE" in os.environ or is_served_locally)


if is_in_pod():
    exit_cleanly()  # A plain task that an agent calls as a remote one never calls into core, and must not run twice.


@PerProcess
def _prepare_process_once() -> None:
    restart_background_loop()  # The task may have forked this process.
    exit_cleanly()


def current_task() -> TaskAttempt | None:
    """Return the attempt of the task that is running this code, or `None` outside a task.

    The first call within a task also prepares the process for calls to Flyte, and for its exit. That is done here
    because every way into core passes here, including those that begin no run: a tool's own task, `Runs`, and memory.
    """
    ctx = flyte.ctx()
    if not ctx:
        return None
    _prepare_process_once()
    action = ctx.task_action or ctx.action  # Inside a trace, `ctx.action` is the trace and not the task.
    return TaskAttempt(
        run_name=action.run_name or action.name,
        action_name=action.name,
        on_cluster=ctx.mode == "remote",
        data=ctx.data,
        context=ctx,
    )
