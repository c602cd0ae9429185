"""Core's public names, and the check of an adapter's."""

import inspect
import types
from typing import Unpack
from unittest.mock import ANY

import pytest

from flyteplugins.agents import core
from flyteplugins.agents.core import native
from flyteplugins.agents.core.adapter import AgentKeywords, Entrypoints
from flyteplugins.agents.core.testing import assert_adapter_conforms

# Each parameter is a name, or a name and its default.
FUNCTIONS = {
    "abbrev": ["value", ("limit", 300)],
    "apply_call_wrapper": ["framework", "call"],
    "apply_instrumentation": ["framework", "payload"],
    "attach_tool_resolver": ["task"],
    "coerce_tool_args": ["task", "kwargs"],
    "durable_step": ["request_key", "run", ("name", "durable_step"), ("dumps", ANY), ("loads", ANY)],
    "duration_ms": ["start_iso", "end_iso"],
    "fingerprint": ["payload"],
    "flush_report": [],
    "instrumented_frameworks": [],
    "jsonable": ["obj"],
    "register_call_wrapper": ["framework", "wrapper"],
    "register_instrumentor": ["framework", "instrumentor"],
    "resolve_memory": ["memory_key", ("audit", True)],
    "run_coro_sync": ["coro"],
    "sync_variant": ["afunc"],
    "task_json_schema": ["task"],
    "tool": [("func", None), ("name", None), ("description", None)],
    "unregister_call_wrapper": ["framework"],
    "unregister_instrumentor": ["framework"],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_keeps_its_signature(name):
    function = getattr(core, name)
    declared = inspect.signature(function).parameters.values()
    added = [p for p in declared if p.kind is p.KEYWORD_ONLY and p.default is not p.empty]
    assert [p.name for p in added] == (
        ["params", "requires_approval", "retry_safe", "on_replay"] if name == "tool" else []
    )
    parameters = [p for p in declared if p not in added]
    assert [p.name if p.default is p.empty else (p.name, p.default) for p in parameters] == FUNCTIONS[name]
    assert all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    assert inspect.iscoroutinefunction(function) == (name in ("durable_step", "flush_report", "resolve_memory"))


def test_public_names_are_exported():
    assert {*FUNCTIONS, "ReportTimeline", "ToolTaskResolver"} <= set(core.__all__) <= set(dir(core))
    assert [name for name in core.__all__ if not hasattr(core, name)] == []
    assert not hasattr(core, "absent")


@pytest.fixture
def adapter():
    module, entrypoints = types.ModuleType("my_adapter"), Entrypoints(None)
    for name in ("run_agent", "run_agent_result", "run_agent_sync", "stream_agent"):
        setattr(module, name, getattr(entrypoints, name))
    module.tool = core.tool
    return module


async def few_keywords(input, *, tools=None): ...


async def few_typed_keywords(input, *, agent=None, **keywords: "Unpack[AgentKeywords]"): ...


def hides_the_task(func=None, **options):
    return hides_the_task if func is None else core.tool(func).__call__


def skips_the_resolver(func=None, **options):
    return skips_the_resolver if func is None else types.SimpleNamespace(__wrapped_task__=func)


@pytest.mark.parametrize(
    ("name", "replacement", "problem"),
    [
        ("run_agent", print, "`run_agent` must be an async function"),
        ("run_agent", few_keywords, "`run_agent` lacks the keywords agent, model, .*durable"),
        ("run_agent", few_typed_keywords, "`run_agent` lacks the keywords model, instructions, output_type$"),
        ("run_agent_result", None, "`run_agent_result` must be an async function"),
        ("run_agent_sync", few_keywords, "`run_agent_sync` must be a sync function"),
        ("stream_agent", few_keywords, "`stream_agent` must be an async generator"),
        ("tool", None, "`tool` must be a function"),
        ("tool", hides_the_task, "must expose the task as `__wrapped_task__`"),
        ("tool", skips_the_resolver, "must give the task a `ToolTaskResolver`"),
    ],
)
def test_one_wrong_name_makes_a_conforming_adapter_fail(adapter, name, replacement, problem):
    assert_adapter_conforms(adapter)
    setattr(adapter, name, replacement)
    with pytest.raises(AssertionError, match=f"my_adapter does not conform:\n.*{problem}"):
        assert_adapter_conforms(adapter)


def test_typed_functions_and_wrapped_methods_conform(adapter):
    assert_adapter_conforms(native)
    adapter.run_agent_sync = core.sync_variant(adapter.run_agent)
    assert_adapter_conforms(adapter)


def test_every_problem_is_listed_at_once():
    with pytest.raises(AssertionError) as caught:
        assert_adapter_conforms(types.ModuleType("empty"))
    for name in ("run_agent", "run_agent_result", "run_agent_sync", "stream_agent", "tool"):
        assert f"\n- `{name}` must be" in str(caught.value)
