"""The typed keywords are the SDK's. When a new SDK fails these, update `_keywords.py`."""

import inspect

import agents

from flyteplugins.agents.core.adapter import AgentKeywords, ToolOptions
from flyteplugins.agents.openai._keywords import RunKeywords, ToolKeywords

SHARED = {*AgentKeywords.__annotations__, "model", "instructions", "output_type", "agent"}
TOOL_OPTIONS = set(ToolOptions.__annotations__)


def parameters(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters} - {"self"}


def test_run_keywords_are_the_sdks():
    assert RunKeywords.__annotations__.keys() - SHARED == parameters(agents.Runner.run) - SHARED - {
        "starting_agent",
        "input",
    }


def test_tool_keywords_are_the_sdks():
    assert ToolKeywords.__annotations__.keys() - TOOL_OPTIONS == parameters(agents.function_tool) - {"func"}
