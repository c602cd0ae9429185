"""Turn functions and Flyte tasks into the SDK's tools."""

import base64
import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Unpack, overload

import pydantic
import pydantic_ai
from pydantic_ai import BinaryContent, BinaryImage, FileUrl, ModelRetry, RunContext, ToolFailed, ToolReturn
from pydantic_ai.exceptions import AgentRunError, ApprovalRequired, CallDeferred, FallbackExceptionGroup, UserError
from pydantic_ai.messages import UploadedFile

from flyteplugins.agents.core import ConfigError, ToolError
from flyteplugins.agents.core.adapter import Json, Outcome, Tool, ToolFactory, schema_of, take_options

from ._keywords import ToolKeywords

# Results that the SDK does not send to the model as JSON.
FILE_PARTS = (BinaryContent, FileUrl, UploadedFile)
CONTENT_PARTS = (ToolReturn, *FILE_PARTS)
# The run must handle these, not the model: a sub-agent's provider error or exceeded limit, a request to pause, and
# the SDK's refusal of something that a step cannot do.
_NOT_FOR_THE_MODEL = (AgentRunError, FallbackExceptionGroup, ApprovalRequired, CallDeferred, UserError)
_ANY_OBJECT = pydantic.TypeAdapter(dict[str, Any])
CORE_TOOL_ATTRIBUTE = "_flyte_tool"
# The prefix of the id of a call that code makes in code mode.
CODE_CALL_PREFIX = "snippet:"


@overload
def tool(func: Callable[..., Any], **options: Unpack[ToolKeywords]) -> pydantic_ai.Tool[Any]: ...
@overload
def tool(
    func: None = None, **options: Unpack[ToolKeywords]
) -> Callable[[Callable[..., Any]], pydantic_ai.Tool[Any]]: ...
def tool(func: Callable[..., Any] | None = None, **options: Unpack[ToolKeywords]) -> Any:
    """Make a `pydantic_ai.Tool` from a Flyte task or any callable. Use it bare, with options, or as a call.

    Args:
        func: A task runs as a child action, with its own container, resources and retries.
        **options: `name`, `description`, `params`, `requires_approval`, `retry_safe` and `on_replay`, as under every
            SDK. Also those of the SDK's `Tool`, such as `prepare`, `timeout`, `sequential` and `max_retries`.

    Raises:
        ConfigError: `func` is a tool already, or its signature cannot be shown to a model.

    Example:
        ```python
        @tool(requires_approval=True)
        async def refund(order: str) -> str: ...
        ```
    """
    return tool_factory.tool(func, **options)


def _make_tool(func: Callable[..., Any], options: dict[str, Any]) -> pydantic_ai.Tool[Any]:
    if given := sorted(options.keys() & {"function_schema", "schema_generator", "takes_ctx"}):
        raise ConfigError(f"tool() reads the function's signature itself. For {given[0]}=, use `pydantic_ai.Tool`.")
    style = options.get("docstring_format", "auto")
    core_tool = Tool(
        func,
        **take_options(options),
        docstring=style == "auto" or style,
        context_types=(RunContext,),
        model_errors=(ModelRetry, ToolFailed),
    )
    if options.get("require_parameter_descriptions"):
        _check_described(core_tool)
    if validator := options.get("args_validator"):
        options["args_validator"] = _with_typed_arguments(core_tool, validator)

    call = _caller(core_tool, counts_errors=options.get("max_retries") is not None)
    schema = pydantic_ai.Tool.from_schema(
        call, core_tool.name, core_tool.description, core_tool.parameters, True
    ).function_schema
    returned = {} if _mentions_parts(core_tool.returns) else schema_of(core_tool.returns)
    schema = dataclasses.replace(schema, validator=_ANY_OBJECT.validator, return_schema=returned)  # type: ignore[arg-type]
    made = pydantic_ai.Tool[Any](call, name=core_tool.name, function_schema=schema, **options)
    core_tool.expose(made)
    return made


tool_factory = ToolFactory(make=_make_tool, sdk_types=(pydantic_ai.Tool,), name_of=lambda made: made.name)


def for_model(outcome: Outcome) -> object:
    """Convert an outcome to a form that every provider accepts."""
    if outcome.is_image and outcome.media_type:
        return BinaryImage(base64.b64decode(outcome.value), media_type=outcome.media_type)
    return outcome.value if outcome.is_plain and not isinstance(outcome.value, str) else outcome.text


def _caller(core_tool: Tool, *, counts_errors: bool) -> Callable[..., Any]:
    declares_parts = _mentions_parts(core_tool.returns)

    async def on_error(error: Exception) -> None:
        if isinstance(error, (ModelRetry, *_NOT_FOR_THE_MODEL)):
            raise error

    async def call(ctx: RunContext[Any], /, **args: Json) -> object:
        outcome = await core_tool.invoke(args, context=ctx, on_error=on_error)
        if outcome.failed:
            raise ModelRetry(outcome.text) if counts_errors else ToolFailed(outcome.text)
        if (ctx.tool_call_id or "").startswith(CODE_CALL_PREFIX) and not outcome.media_type:
            return outcome.value
        # Only the declared type counts, because data that merely looks like a file's URL must not be fetched.
        if not declares_parts or outcome.media_type:
            return for_model(outcome)
        return _with_preview(core_tool.name, outcome.as_type(core_tool.returns))

    vars(call)[CORE_TOOL_ATTRIBUTE] = core_tool
    return call


def _with_preview(name: str, result: object) -> object:
    """Cut a `ToolReturn`'s value if it is too long or is bytes, like any other result of one of our tools."""
    if isinstance(result, ToolReturn) and not has_parts(result.return_value):
        outcome = Outcome.of(name, result.return_value)
        return result if outcome.is_plain else dataclasses.replace(result, return_value=for_model(outcome))
    return result if has_parts(result) else for_model(Outcome.of(name, result))


def has_parts(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(has_parts, value.values()))
    return any(map(has_parts, value)) if isinstance(value, list | tuple) else isinstance(value, CONTENT_PARTS)


def _mentions_parts(declared: Any) -> bool:
    kind = typing.get_origin(declared) or declared
    return (isinstance(kind, type) and issubclass(kind, CONTENT_PARTS)) or any(
        map(_mentions_parts, typing.get_args(declared))
    )


def _check_described(core_tool: Tool) -> None:
    if bare := [name for name, schema in core_tool.parameters["properties"].items() if "description" not in schema]:
        raise ConfigError(
            f"The parameter `{bare[0]}` of `{core_tool.name}` has no description. Add one to the docstring."
        )


def _with_typed_arguments(core_tool: Tool, validator: Callable[..., Any]) -> Callable[..., Any]:
    async def validate(ctx: RunContext[Any], /, **args: Json) -> None:
        try:
            typed = core_tool.arguments(args)
        except ToolError as error:
            raise ModelRetry(str(error)) from error
        if inspect.isawaitable(checked := validator(ctx, **typed)):
            await checked

    return validate
