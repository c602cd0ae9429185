"""The native agent's tools, and Flyte's types for them."""

import dataclasses
from typing import TYPE_CHECKING, Any

from .._codec import Json
from .._errors import ToolError
from .._run.open_run import open_run
from .._run.options import RunOptions
from .._run.scope import current_call
from .._run.steps import Prompt
from .._tools.agent_tool import is_agent_tool
from .._tools.function import Function
from .._tools.tool import Tool
from . import llm

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool, LLMCallable, LLMMessage

SDK = "flyte"


def adopt(item: Any, name: str | None, call_llm: "LLMCallable", model: str) -> Tool:
    if is_agent_tool(item) and item.call_handler:
        item = dataclasses.replace(item, call_llm=_recorded(call_llm), model=model)
    return Tool(item, name=name)


def _recorded(call_llm: "LLMCallable") -> "LLMCallable":
    """`call_llm` for a tool's `call_handler`: each call is a run of one turn, under the tool's call."""

    async def recorded(model: str, system: str, messages: list[Json], tools: list[Json] | None) -> "LLMMessage":
        options = call.options.for_sub_agent() if (call := current_call.get()) else RunOptions()
        async with open_run(sdk=SDK, name="call_llm", input=[system, messages, tools], options=options) as run:
            answer = await run.branch().turn(
                Prompt(model=model), lambda: llm.ask(call_llm, model, system, messages, tools, None)
            )
            return run.finish(llm.to_llm_message(answer), None).output

    return recorded


def as_agent_tool(tool: Tool) -> "AgentTool":
    from flyte.ai.agents import AgentTool

    async def execute(args: dict[str, Any]) -> Any:
        if (outcome := await tool.invoke(args)).failed:
            raise ToolError(outcome.text)
        return outcome.as_type(tool.returns)

    return AgentTool(tool.name, tool.description, tool.parameters, execute, tool._is_gated, "custom")


def described(function: Function) -> dict[str, str]:
    required = function.parameters.get("required", ())
    parameters = [
        f"{name}{'' if name in required else '?'}: {schema.get('type', 'any')}"
        for name, schema in function.parameters.get("properties", {}).items()
    ]
    signature = f"{function.name}({', '.join(parameters)})"
    return {"name": function.name, "signature": signature, "description": function.description}
