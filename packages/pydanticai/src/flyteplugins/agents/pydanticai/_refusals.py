"""Refuse the SDK features that cannot be recorded."""

from collections.abc import Iterable

from pydantic_ai import ApprovalRequired, CallDeferred, ToolDefinition
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import unrecordable

_USE_A_FUNCTION = "Offer it as a function or a Flyte task that returns the result."


def check_tools(tools: Iterable[ToolDefinition]) -> None:
    for tool in tools:
        if tool.kind == "external":
            raise unrecordable(f"The external tool `{tool.name}`", _USE_A_FUNCTION)


def check_settings(model: Model, settings: ModelSettings | None) -> None:
    if {**(model.settings or {}), **(settings or {})}.get("openai_conversation_id"):
        raise unrecordable(
            "A run with openai_conversation_id", "A retry would add its messages twice. Use memory_key=."
        )


def deferral(tool: str, signal: ApprovalRequired | CallDeferred) -> ConfigError:
    return unrecordable(f"The {type(signal).__name__} that `{tool}` raised", "Have it return a result.")


def deferred_results() -> ConfigError:
    return unrecordable("A run with deferred_tool_results=", "Put the results in message_history=.")
