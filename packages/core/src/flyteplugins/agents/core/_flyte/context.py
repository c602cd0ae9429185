"""The Flyte task that the current code runs in."""

import re
from dataclasses import dataclass, field
from typing import Any

import flyte
import flyte.models

from .private import restart_background_loop

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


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


def current_task() -> TaskAttempt | None:
    """Return the attempt of the task that is running this code, or `None` outside a task."""
    ctx = flyte.ctx()
    if not ctx:
        return None
    restart_background_loop()  # The task may have forked this process.
    action = ctx.task_action or ctx.action  # Inside a trace, `ctx.action` is the trace and not the task.
    return TaskAttempt(
        run_name=action.run_name or action.name,
        action_name=action.name,
        on_cluster=ctx.mode == "remote",
        data=ctx.data,
        context=ctx,
    )
