"""An agent's tools as the functions of a snippet."""

import json
from typing import Any

import agents
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from flyteplugins.agents.core.adapter import Call, Function, Outcome, RunOptions, code_tool, schema_of

from ._calls import Unrecorded, unrecorded
from ._tools import tool


def offered(tools: list[agents.Tool], options: RunOptions) -> list[agents.Tool]:
    """`run_code`, and the tools that only the SDK can run in full: hosted ones, and those with guardrails."""
    functions, rest = [], []
    for item in tools:
        inner = unrecorded(item)
        if inner and not (inner.tool.tool_input_guardrails or inner.tool.tool_output_guardrails):
            functions.append(_function(inner))
        else:
            rest.append(item)
    if not functions:
        return rest
    run_code = code_tool(functions, options, context_type=ToolContext)
    return [tool(run_code, description=run_code.__doc__), *rest]


def _function(inner: Unrecorded) -> Function:
    async def invoke(call: Call, outer: ToolContext[Any]) -> Outcome:
        arguments = json.dumps(call.args)
        asked = ResponseFunctionToolCall(
            type="function_call", call_id=call.id, name=inner.tool.name, arguments=arguments
        )
        context = ToolContext.from_agent_context(outer, call.id, asked, outer.agent, run_config=outer.run_config)
        return await inner.execute(call, context, arguments)

    return Function(
        name=inner.tool.qualified_name,
        description=inner.tool.description,
        parameters=inner.ours.parameters if inner.ours else inner.tool.params_json_schema,
        returns=schema_of(inner.returns or Any),
        invoke=invoke,
    )
