"""Code mode: offer an agent's tools as functions that the model's code can call."""

from typing import Any

import pydantic
from pydantic_ai import ModelRetry, RunContext, ToolCallPart, ToolDenied, ToolFailed, ToolReturn
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool

from flyteplugins.agents.core.adapter import Call, Function, Outcome, RunOptions, code_tool

from ._tools import CODE_CALL_PREFIX, tool


def is_callable(made: ToolsetTool[Any]) -> bool:
    """Whether code may call this tool. Only the model may call output tools and tools that change the run itself."""
    return made.tool_def.kind == "function" and made.tool_def.tool_kind is None


def toolset(
    source: AbstractToolset[Any], tools: dict[str, ToolsetTool[Any]], options: RunOptions
) -> FunctionToolset[Any]:
    """Return a toolset with `run_code`, whose calls go through the SDK's validators and hooks to `source`."""

    async def invoke(call: Call, ctx: RunContext[Any]) -> Outcome:
        manager = ToolManager(toolset=source, root_capability=ctx.root_capability, ctx=ctx, tools=tools)
        part = ToolCallPart(call.name, call.args, CODE_CALL_PREFIX + call.id)
        try:
            result = await manager.handle_call(part, wrap_validation_errors=False)
        except (ModelRetry, ToolFailed, pydantic.ValidationError) as error:
            return Outcome(value=str(error), failed=True)
        if isinstance(result, ToolDenied):
            return Outcome(value=result.message, failed=True)
        return Outcome.of(call.name, result.return_value if isinstance(result, ToolReturn) else result)

    definitions = [made.tool_def for made in tools.values()]
    functions = [
        Function(
            name=one.name,
            description=one.description or "",
            parameters=one.parameters_json_schema,
            returns=one.return_schema or {},
            invoke=invoke,
        )
        for one in definitions
    ]
    run_code = code_tool(functions, options, context_type=RunContext, serial=any(one.sequential for one in definitions))
    return FunctionToolset([tool(run_code, description=run_code.__doc__)])
