"""The typed keywords are the SDK's. When a new SDK fails these, update `_keywords.py`."""

import inspect

from google.adk.runners import Runner
from google.adk.tools import BaseTool, FunctionTool

from flyteplugins.agents.adk._keywords import RunKeywords, ToolKeywords
from flyteplugins.agents.core.adapter import AgentKeywords, ToolOptions

SHARED = {*AgentKeywords.__annotations__, "model", "instructions", "output_type", "agent"}
TOOL_OPTIONS = set(ToolOptions.__annotations__)


def parameters(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters} - {"self"}


def test_run_keywords_are_the_sdks():
    set_by_us = {"app", "node", "new_message", "invocation_id"}
    not_offered = {"plugin_close_timeout", "yield_user_message", "abort_signal"}
    assert (
        RunKeywords.__annotations__.keys() - SHARED
        == parameters(Runner, Runner.run_async) - SHARED - set_by_us - not_offered
    )


def test_tool_keywords_are_the_sdks():
    assert ToolKeywords.__annotations__.keys() - TOOL_OPTIONS == parameters(FunctionTool, BaseTool) - TOOL_OPTIONS - {
        "func"
    }
