"""Lets a Flyte worker load the task behind a tool."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._flyte.private import AsyncFunctionTaskTemplate, TaskTemplate, default_resolver
from .child import FunctionTask
from .task import derive

_DERIVED = "as-tool"


class ToolTaskResolver:
    """A Flyte task resolver for a task that is decorated with `tool`.

    The task's name in its module then refers to the tool, so Flyte's default resolver would not find the task.
    """

    @property
    def import_path(self) -> str:
        """The name by which a worker imports this resolver."""
        return "flyteplugins.agents.core.ToolTaskResolver"

    def load_task(self, loader_args: Sequence[str]) -> TaskTemplate[Any, Any, Any]:
        """Import and return the task, given the `loader_args` that the method of that name returned."""
        if loader_args[0] == _DERIVED:
            _, resolver, *rest = loader_args
            return as_tool_task(_unwrap(pkgutil.resolve_name(resolver)().load_task(rest)))
        return _unwrap(default_resolver().load_task(list(loader_args)))

    def loader_args(self, task: TaskTemplate[Any, Any, Any], root_dir: Path) -> list[str]:
        """Return the arguments with which a worker can load `task`, whose code is under `root_dir`."""
        return list(default_resolver().loader_args(task=task, root_dir=root_dir))


class _DerivedTaskResolver(ToolTaskResolver):
    """Makes the worker load the user's task in the usual way, and then derive the tool's task from it."""

    def __init__(self, source: FunctionTask) -> None:
        self._source = source

    def loader_args(self, task: TaskTemplate[Any, Any, Any], root_dir: Path) -> list[str]:
        resolver = self._source.task_resolver or ToolTaskResolver()
        return [_DERIVED, resolver.import_path, *resolver.loader_args(task=self._source, root_dir=root_dir)]


def as_tool_task(task: FunctionTask) -> FunctionTask:
    """Derive the task that runs a user's task as a tool, with a resolver that can load it on a worker."""
    return derive(task, _DerivedTaskResolver(task))


def attach_tool_resolver(task: Any) -> None:
    """Make workers load a task through `ToolTaskResolver`.

    Args:
        task: The task, which is changed in place. Nothing happens if it is not a function task, or if it has a
            resolver already.
    """
    if isinstance(task, AsyncFunctionTaskTemplate) and task.task_resolver is None:
        task.task_resolver = ToolTaskResolver()


def _unwrap(found: Any) -> FunctionTask:
    task: FunctionTask = getattr(found, "__wrapped_task__", None) or found
    return task
