"""Refuse the SDK features that cannot be recorded."""

from collections.abc import Iterable

from pydantic_ai import ToolDefinition
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import RunOptions, unrecordable


def check_tools(tools: Iterable[ToolDefinition], options: RunOptions) -> None:
    for tool in tools:
        if tool.kind == "external" and options.memory_key is not None:
            raise pause_with_memory(f"The external tool `{tool.name}`")


def check_settings(model: Model, settings: ModelSettings | None) -> None:
    if {**(model.settings or {}), **(settings or {})}.get("openai_conversation_id"):
        raise unrecordable(
            "A run with openai_conversation_id", "A retry would add its messages twice. Use memory_key=."
        )


def realtime() -> ConfigError:
    return ConfigError(
        "A realtime session cannot be recorded, because its live connection cannot be replayed. Leave FlyteDurability "
        "out of this agent, and pass it in capabilities= to each run that is not realtime."
    )


def pause_with_memory(what: str) -> ConfigError:
    return ConfigError(
        f"{what} cannot be used with memory_key=, because a memory holds no call without its result. Keep the "
        "conversation yourself, and pass it as message_history=."
    )


def deferral_in_code(tool: str) -> ConfigError:
    return ConfigError(
        f"`{tool}` raised CallDeferred, but code cannot wait for a result from outside the run. Have it return a "
        "result, or leave out code_mode=."
    )


def asked_after_approval(tool: str) -> ConfigError:
    return ConfigError(
        f"`{tool}` raised ApprovalRequired although its call was approved. Have it check ctx.tool_call_approved."
    )
