"""Code mode: offer a request's tools as functions that the model's code can call."""

import dataclasses
from typing import Any

from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.adapter import Call, Function, Outcome, code_tool, schema_of

from . import _sdk
from ._calls import ToolCall, original, record_tools, with_run_async
from ._effects import Effects
from ._hooks import in_snippet
from ._scope import AgentTurns
from ._tools import FlyteTool, tool

# These tools control the run, and work only when the model calls them directly.
_CONTROL_TOOLS = ("exit_loop", "finish_task", "run_code", "set_model_response", "transfer_to_agent")


def apply_code_mode(request: LlmRequest, agent_turns: AgentTurns, plugin: BasePlugin) -> None:
    """Replace a request's function tools with `run_code`."""
    functions = []
    for group in request.config.tools or ():
        if isinstance(group, types.Tool) and group.function_declarations:
            declared, group.function_declarations = group.function_declarations, []
            for one in declared:
                made = request.tools_dict.get(one.name or "")
                if made is None or made.is_long_running or one.name in _CONTROL_TOOLS:
                    group.function_declarations.append(one)
                else:
                    functions.append(_function(one, original(request.tools_dict.pop(made.name)), agent_turns, plugin))
    if functions:
        request.config.tools = [g for g in request.config.tools or () if getattr(g, "function_declarations", 0) != []]
        run_code = code_tool(functions, agent_turns.scope.run.options, context_type=ToolContext)
        request.append_tools([tool(run_code, description=run_code.__doc__)])
        record_tools(request, agent_turns, plugin)


def _function(
    declared: types.FunctionDeclaration, made: BaseTool, agent_turns: AgentTurns, plugin: BasePlugin
) -> Function:
    async def invoke(call: Call, outer: ToolContext) -> Outcome:
        """Call through ADK's dispatch, so that callbacks and plug-ins can block the call or change its result."""
        outcomes: list[Outcome] = []

        async def run_async(*, args: dict[str, Any], tool_context: ToolContext) -> object:
            outcomes.append(await ToolCall(made, call.name, args, tool_context, agent_turns, plugin).execute())
            return {"error" if outcomes[0].failed else "result": outcomes[0].value}

        asked = types.FunctionCall(id=call.id, name=call.name, args=call.args)
        tools = {call.name: in_snippet(with_run_async(made, run_async))}
        event = await _sdk.dispatch(_sdk.invocation(outer), [asked], tools)
        response = jsonable(event.get_function_responses()[0].response) if event else {}
        key = next(iter(response)) if response.keys() in ({"result"}, {"error"}) else None
        outcome = outcomes[0] if outcomes else Outcome(value=None)
        return dataclasses.replace(outcome, value=response[key] if key else response, failed=key == "error")

    async def restore(outcome: Outcome, outer: ToolContext) -> None:
        await Effects(made.name, outer, agent_turns.scope.writes).restore(outcome.extra or {})

    schema = declared.parameters and declared.parameters.json_schema.model_dump(
        mode="json", exclude_none=True, by_alias=True
    )
    return Function(
        name=made.name,
        description=declared.description or "",
        parameters=declared.parameters_json_schema or schema or {},
        returns=schema_of(made.tool.returns) if isinstance(made, FlyteTool) else {},
        invoke=invoke,
        restore=restore,
    )
