"""Finding a tool's task again on a Flyte worker."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._flyte.private import AsyncFunctionTaskTemplate, TaskTemplate, default_resolver
from .task import FunctionTask, derive

_DERIVED = "as-tool"


class ToolTaskResolver:
    """Loads a task whose name in its module belongs to the tool that wraps it."""

    @property
    def import_path(self) -> str:
        return "flyteplugins.agents.core.ToolTaskResolver"

    def load_task(self, loader_args: Sequence[str]) -> TaskTemplate[Any, Any, Any]:
        if loader_args[0] == _DERIVED:
            _, resolver, *rest = loader_args
            return as_tool_task(_unwrap(pkgutil.resolve_name(resolver)().load_task(rest)))
        return _unwrap(default_resolver().load_task(list(loader_args)))

    def loader_args(self, task: TaskTemplate[Any, Any, Any], root_dir: Path) -> list[str]:
        return list(default_resolver().loader_args(task=task, root_dir=root_dir))


class _DerivedTaskResolver(ToolTaskResolver):
    """Has the worker load the user's task as it would anyway, and derive the tool's task from it."""

    def __init__(self, source: FunctionTask) -> None:
        self._source = source

    def loader_args(self, task: TaskTemplate[Any, Any, Any], root_dir: Path) -> list[str]:
        resolver = self._source.task_resolver or ToolTaskResolver()
        return [_DERIVED, resolver.import_path, *resolver.loader_args(task=self._source, root_dir=root_dir)]


def as_tool_task(task: FunctionTask) -> FunctionTask:
    return derive(task, _DerivedTaskResolver(task))


def attach_tool_resolver(task: Any) -> None:
    """Have a worker load `task` through `ToolTaskResolver`, unless it is no function task or has its own resolver."""
    if isinstance(task, AsyncFunctionTaskTemplate) and task.task_resolver is None:
        task.task_resolver = ToolTaskResolver()


def _unwrap(found: Any) -> FunctionTask:
    task: FunctionTask = getattr(found, "__wrapped_task__", None) or found
    return task
