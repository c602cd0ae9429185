"""The check of an adapter's names and signatures."""

import inspect
from collections.abc import Callable
from typing import Any

import flyte

from .._entrypoints import find_entrypoints
from .._keywords import SHARED_KEYWORDS, declared_keywords
from .._tools.resolver import ToolTaskResolver

_ENTRY_POINTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "run_agent": ("an async function", inspect.iscoroutinefunction),
    "run_agent_result": ("an async function", inspect.iscoroutinefunction),
    "run_agent_sync": ("a sync function", lambda f: callable(f) and not inspect.iscoroutinefunction(f)),
    "stream_agent": ("an async generator", inspect.isasyncgenfunction),
}


async def probe(city: str) -> str:
    """Look up a city."""
    return city


def assert_adapter_conforms(adapter: Any) -> None:
    """Check that a module has an adapter's five names, in the right shapes. `ConformanceSuite` checks behaviour."""
    if problems := [*_entry_point_problems(adapter), *_tool_problems(adapter)]:
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise AssertionError(f"{getattr(adapter, '__name__', adapter)} does not conform:{listed}")


def _entry_point_problems(adapter: Any) -> list[str]:
    problems = []
    for name, (kind, fits) in _ENTRY_POINTS.items():
        function: Any = getattr(adapter, name, None)
        if not fits(function):
            problems.append(f"`{name}` must be {kind}")
            continue
        original = inspect.unwrap(function, stop=inspect.ismethod)
        if inspect.ismethod(original) and find_entrypoints(original):  # These methods take every keyword.
            continue
        offered = declared_keywords(function)
        if missing := [keyword for keyword in SHARED_KEYWORDS if keyword not in offered]:
            problems.append(f"`{name}` lacks the keywords {', '.join(missing)}")
    return problems


def _tool_problems(adapter: Any) -> list[str]:
    if not callable(tool := getattr(adapter, "tool", None)):
        return ["`tool` must be a function"]
    problems = []
    for form, make in (("tool(task)", tool), ("tool(name=...)(task)", lambda task: tool(name="renamed")(task))):
        task = flyte.TaskEnvironment("conformance_probe").task(probe)
        if getattr(make(task), "__wrapped_task__", None) is not task:
            problems.append(f"`{form}` must expose the task as `__wrapped_task__`")
        if not isinstance(task.task_resolver, ToolTaskResolver):
            problems.append(f"`{form}` must give the task a `ToolTaskResolver`")
    return problems
