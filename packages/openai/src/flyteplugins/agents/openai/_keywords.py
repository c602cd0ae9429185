"""The types of the keywords of `run_agent`, `Runner` and `tool`. A test compares them with the SDK's signatures."""

from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

from agents import (
    Agent,
    AgentBase,
    FunctionToolCustomDataExtractor,
    Model,
    RunConfig,
    RunContextWrapper,
    RunErrorHandlers,
    RunHooks,
    Session,
    ToolCaller,
    ToolInputGuardrail,
    ToolOutputGuardrail,
)
from agents.function_schema import DocstringStyle
from agents.tool import ToolErrorFunction, ToolTimeoutBehavior

from flyteplugins.agents.core import CodeLimits
from flyteplugins.agents.core.adapter import AgentKeywords, RecordingKeywords, ToolOptions


class _SdkKeywords(TypedDict, total=False):
    hooks: RunHooks[Any] | None
    run_config: RunConfig | dict[str, Any] | None
    error_handlers: RunErrorHandlers[Any] | None
    previous_response_id: str | None
    auto_previous_response_id: bool
    conversation_id: str | None
    session: Session | None


class RunKeywords(AgentKeywords, _SdkKeywords, total=False):
    """The keywords of `run_agent`: those that every adapter has, and those of the SDK's `Runner.run`."""

    model: str | Model | None
    instructions: str | Callable[[RunContextWrapper[Any], Agent[Any]], str | Awaitable[str]] | None
    context: Any


class DurableKeywords(RecordingKeywords, total=False):
    """The keywords that `Runner` takes beside the SDK's."""

    name: str | None
    memory_key: str | None
    memory_window: int | None
    code_mode: bool | CodeLimits


class RunnerKeywords(DurableKeywords, _SdkKeywords, total=False):
    """The keywords of `Runner.run`."""

    max_turns: int | None


class ToolKeywords(ToolOptions, total=False):
    """The keywords of `tool`: those that every adapter has, and those of `function_tool`."""

    name_override: str | None
    description_override: str | None
    docstring_style: DocstringStyle | None
    use_docstring_info: bool
    failure_error_function: ToolErrorFunction | None
    strict_mode: bool
    is_enabled: bool | Callable[[RunContextWrapper[Any], AgentBase[Any]], bool | Awaitable[bool]]
    needs_approval: bool | Callable[[RunContextWrapper[Any], dict[str, Any], str], Awaitable[bool]]
    tool_input_guardrails: list[ToolInputGuardrail[Any]] | None
    tool_output_guardrails: list[ToolOutputGuardrail[Any]] | None
    timeout: float | None
    timeout_behavior: ToolTimeoutBehavior
    timeout_error_function: ToolErrorFunction | None
    defer_loading: bool
    custom_data_extractor: FunctionToolCustomDataExtractor | None
    allowed_callers: list[ToolCaller] | None
    output_type: Any
    output_json_schema: dict[str, Any] | None
