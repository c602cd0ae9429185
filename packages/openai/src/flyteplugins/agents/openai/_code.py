"""Code mode: offer an agent's tools as functions that the model's code can call."""

import json
from typing import Any

import agents
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall

from flyteplugins.agents.core.adapter import Call, Function, Outcome, RunOptions, code_tool, schema_of

from ._calls import ToolRunner, runner_of
from ._tools import tool


def apply_code_mode(tools: list[agents.Tool], options: RunOptions) -> list[agents.Tool]:
    """Replace the tools with `run_code`, except those that only the SDK can run: hosted or guardrailed ones."""
    functions, rest = [], []
    for item in tools:
        inner = runner_of(item)
        if inner and not (inner.tool.tool_input_guardrails or inner.tool.tool_output_guardrails):
            inner.declare()
            functions.append(_function(inner))
        else:
            rest.append(item)
    if not functions:
        return rest
    run_code = code_tool(functions, options, context_type=ToolContext)
    return [tool(run_code, description=run_code.__doc__), *rest]


def _function(inner: ToolRunner) -> Function:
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
        parameters=inner.core_tool.parameters if inner.core_tool else inner.tool.params_json_schema,
        returns=schema_of(inner.returns or Any),
        invoke=invoke,
    )
