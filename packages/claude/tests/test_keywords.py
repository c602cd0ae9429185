"""The typed keywords are the SDK's. When a new SDK fails these, update `_keywords.py`."""

import inspect
import typing

import claude_agent_sdk as sdk

from flyteplugins.agents.claude._keywords import RunKeywords, ToolKeywords
from flyteplugins.agents.core.adapter import AgentKeywords, ToolOptions

SHARED = {*AgentKeywords.__annotations__, "model", "instructions", "output_type", "agent"}
TOOL_OPTIONS = set(ToolOptions.__annotations__)


def parameters(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters} - {"self"}


def test_run_keywords_are_the_sdks():
    assert RunKeywords.__annotations__.keys() - SHARED == parameters(sdk.ClaudeAgentOptions) - SHARED | {"options"}
    ours, theirs = RunKeywords.__annotations__, typing.get_type_hints(sdk.ClaudeAgentOptions)
    assert [name for name in theirs.keys() - SHARED if ours[name] != theirs[name]] == []


def test_tool_keywords_are_the_sdks():
    assert ToolKeywords.__annotations__.keys() - TOOL_OPTIONS == parameters(sdk.tool) - TOOL_OPTIONS - {"input_schema"}
