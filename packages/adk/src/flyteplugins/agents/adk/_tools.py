"""Turn functions and Flyte tasks into ADK's tools."""

import re
from collections.abc import Callable
from typing import Any, Unpack, overload

from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_context import ToolContext
from google.adk.workflow import BaseNode
from google.genai import types

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Outcome, Tool, ToolFactory, take_options

from . import _codec, _sdk
from ._keywords import ToolKeywords

_SDK_TOOLS = (BaseTool, BaseToolset, BaseNode)
_ATTRIBUTES = ("title", "is_long_running", "custom_metadata", "behavior", "response_scheduling")
# These models refuse media in a function response.
_TEXT_ONLY = re.compile(r"gemini-[12]\b")


@overload
def tool(func: Callable[..., Any], **options: Unpack[ToolKeywords]) -> FunctionTool: ...
@overload
def tool(func: None = None, **options: Unpack[ToolKeywords]) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(func: Callable[..., Any] | None = None, **options: Unpack[ToolKeywords]) -> Any:
    """Make a `FunctionTool` from a Flyte task or any callable. Use it bare, with options, or as a call.

    Args:
        func: A task runs as a child action, with its own container, resources and retries.
        **options: `name`, `description`, `params`, `requires_approval`, `retry_safe` and `on_replay`, as under every
            SDK. Also those of ADK's `FunctionTool` and `BaseTool`, such as `is_long_running` and `custom_metadata`.

    Raises:
        ConfigError: `func` is a tool already, or its signature cannot be shown to a model.

    Example:
        ```python
        @tool(requires_approval=True)
        async def refund(order: str) -> str: ...
        ```
    """
    return tool_factory.tool(func, **options)


def _make_tool(func: Callable[..., Any], options: dict[str, Any]) -> FunctionTool:
    ours = Tool(func, context_types=(ToolContext,), **(shared := take_options(options)))
    if "tool_context" in ours.parameters.get("properties", {}):
        raise ConfigError(f"The model would be asked for `tool_context` of `{ours.name}`. Annotate it: ToolContext.")
    attributes = {key: options.pop(key) for key in _ATTRIBUTES if key in options}
    made = FlyteTool(ours.task.func if ours.task else func, **options)
    made.tool, made.name, made.description, made.parameters = ours, ours.name, ours.description, ours.parameters
    vars(made).update(attributes, on_replay=shared.get("on_replay"))
    ours.expose(made)
    return made


def _tool_name(item: object) -> str | None:
    return item.name if isinstance(item, BaseTool) else getattr(item, "__name__", None)


tool_factory = ToolFactory(make=_make_tool, sdk_types=_SDK_TOOLS, name_of=_tool_name)


class FlyteTool(_sdk.DeclaredTool):
    """The tool type that `tool` returns. It also works under ADK's own `Runner`."""

    tool: Tool
    on_replay: str | None

    async def check_require_confirmation(self, args: dict[str, Any], tool_context: ToolContext) -> bool:
        # ADK's gate stops a call only for `True` itself, and leaves other true values to the `run_async` replaced here.
        return bool(await super().check_require_confirmation(args, tool_context))

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        return for_sdk(await self.outcome(args, tool_context))

    async def outcome(self, args: dict[str, Any], context: ToolContext) -> Outcome:
        return await self.tool.invoke(args, context=context)


def for_sdk(outcome: Outcome, model: str = "") -> object:
    """Convert an outcome to the result that ADK shows to `model`. One of ADK's own tools gets back what it returned."""
    result = outcome.for_sdk(lambda: _from_json(outcome, model))
    return _codec.untagged(result) if result is outcome.value else result


def _from_json(outcome: Outcome, model: str) -> object:
    if outcome.failed and isinstance(outcome.value, str):
        return {"error": outcome.text}
    if outcome.is_image and not _TEXT_ONLY.search(model):
        blob = {"inline_data": {"mime_type": outcome.media_type, "data": outcome.value}}
        return _codec.load(types.Part, blob)
    if outcome.media_type or isinstance(outcome.value, str):
        return outcome.text
    value = _codec.untagged(outcome.value)
    return value if outcome.is_plain or _codec.has_media(value) else outcome.text
