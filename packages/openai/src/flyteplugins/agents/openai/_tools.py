"""Turn functions and Flyte tasks into the SDK's tools."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, Unpack, overload

import agents
from agents import FunctionTool, RunContextWrapper, ToolOutputFileContent, ToolOutputImage, ToolOutputText
from agents.tool_context import ToolContext

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import (
    Call,
    Json,
    Outcome,
    RunOptions,
    Tool,
    ToolFactory,
    take_options,
)

from . import _sdk
from ._keywords import ToolKeywords
from ._schema import strict_schema

_SDK_TOOLS = tuple(typing.get_origin(kind) or kind for kind in typing.get_args(agents.Tool))
_PARTS = (ToolOutputText, ToolOutputImage, ToolOutputFileContent)


@overload
def tool(func: Callable[..., Any], **options: Unpack[ToolKeywords]) -> FunctionTool: ...
@overload
def tool(func: None = None, **options: Unpack[ToolKeywords]) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def tool(func: Callable[..., Any] | None = None, **options: Unpack[ToolKeywords]) -> Any:
    """Make a `FunctionTool` from a Flyte task or any callable. Use it bare, with options, or as a call.

    Args:
        func: A task runs as a child action, with its own container, resources and retries.
        **options: `name`, `description`, `params`, `requires_approval`, `retry_safe` and `on_replay`, as under every
            SDK. Also those of the SDK's `function_tool`, such as `is_enabled`, `timeout` and `failure_error_function`.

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
    for key in ("name", "description"):
        options[key] = options.pop(f"{key}_override", None) or options.get(key)
    core_tool = Tool(
        func,
        **take_options(options),
        docstring=options.pop("use_docstring_info", True) and (options.pop("docstring_style", None) or True),
        context_types=(RunContextWrapper,),
        model_errors=(agents.ModelBehaviorError,),
    )
    strict = strict_schema(core_tool.parameters) if options.get("strict_mode", True) else None
    if strict is None and options.get("strict_mode"):
        raise ConfigError(f"The parameters of `{core_tool.name}` have no strict schema. Drop strict_mode=True.")

    # The SDK's own factory checks and keeps the options. We then replace the schema and the function.
    async def placeholder() -> None: ...

    placeholder.__annotations__["return"] = core_tool.returns
    made = agents.function_tool(
        placeholder, name_override=core_tool.name, description_override=core_tool.description, **options
    )
    made.params_json_schema, made.strict_json_schema = strict or core_tool.parameters, strict is not None
    made.on_invoke_tool = Invoker(core_tool, options)
    core_tool.expose(made)
    return made


def _function_name(item: agents.Tool) -> str | None:
    return item.qualified_name if isinstance(item, FunctionTool) else None


tool_factory = ToolFactory(make=_make_tool, sdk_types=_SDK_TOOLS, name_of=_function_name)


class Invoker:
    """The `on_invoke_tool` of a tool that `tool` made. It also works under the SDK's own `Runner`."""

    def __init__(self, core_tool: Tool, options: dict[str, Any]) -> None:
        self.tool = core_tool
        self._options = options

    async def __call__(self, context: ToolContext[Any], arguments: str) -> object:
        return for_sdk(await self.outcome(context, arguments), context, self.tool.returns, as_text=True)

    async def outcome(self, context: ToolContext[Any], arguments: str) -> Outcome:
        async def on_error(error: Exception) -> str:
            if (handler := self._options["failure_error_function"]) is None:
                raise error
            text = handler(context, error)
            return str(await text if inspect.isawaitable(text) else text)

        args, custom = Call("", self.tool.name, arguments).args, "failure_error_function" in self._options
        return await self.tool.invoke(args, context=context, on_error=on_error if custom else None)


def check_context(tool: agents.Tool, options: RunOptions) -> None:
    if isinstance(tool, FunctionTool) and isinstance(tool.on_invoke_tool, Invoker):
        tool.on_invoke_tool.tool.check(options)


def for_sdk(outcome: Outcome, context: ToolContext[Any], returns: object, *, as_text: bool) -> object:
    """Convert an outcome for the SDK.

    One of the SDK's own tools gets back what it returned. With `as_text`, which is for our tools, the result is text or
    content parts, because the SDK would show the model a `repr` of anything else.
    """
    if outcome.failed:
        _sdk.mark_failed(context)
    return outcome.for_sdk_as_text(lambda: _from_json(outcome, returns, as_text=as_text), returns)


def _from_json(outcome: Outcome, returns: object, *, as_text: bool) -> object:
    if outcome.is_image:
        # Add a text description, because Chat Completions does not accept an image from a tool.
        image = ToolOutputImage(image_url=f"data:{outcome.media_type};base64,{outcome.value}")
        return [ToolOutputText(text=outcome.text), image]
    if outcome.failed or outcome.media_type:
        return outcome.text
    value = Outcome(value=outcome.value).as_type(returns)  # Only the declared type makes a result a content part.
    parts = value if isinstance(value, list) else [value]
    if parts and all(isinstance(part, _PARTS) or (not as_text and _is_part(part)) for part in parts):
        truncated = [_truncated(part) for part in parts]
        return truncated if isinstance(value, list) else truncated[0]
    return outcome.text if as_text or isinstance(value, str) or not outcome.is_plain else value


def _is_part(value: Json) -> bool:
    content = {"text", "image_url", "file_id", "file_data", "file_url"}
    return isinstance(value, dict) and value.get("type") in ("text", "image", "file") and bool(content & value.keys())


def _truncated(part: Any) -> Any:
    if isinstance(part, ToolOutputText):
        return ToolOutputText(text=Outcome(value=part.text).text)
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {**part, "text": Outcome(value=part["text"]).text}
    return part
