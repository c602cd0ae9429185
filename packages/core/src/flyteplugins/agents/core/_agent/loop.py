"""Ask the model, run its calls, and ask again."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import pydantic

from .._codec import Json, dumps, jsonable
from .._codemode.tool import code_tool
from .._entrypoints import Request
from .._errors import AgentError, ConfigError
from .._instrumentation import apply_call_wrapper
from .._run.limits import CodeLimits
from .._run.memory import Memory
from .._run.open_run import open_run
from .._run.options import ApprovalCallback, RunOptions
from .._run.outcome import Outcome
from .._run.run import Run
from .._run.steps import Answer, Call, Prompt
from .._tools.function import Function
from .._tools.hints import for_pydantic
from .._tools.mcp import mcp_functions
from .._tools.tool import Tool, check_names
from .._usage import RunResult
from . import llm
from .history import History
from .tools import SDK

if TYPE_CHECKING:
    from flyte.ai.agents import LLMCallable, MCPServerSpec

Input: TypeAlias = str | list[dict[str, Any]]

_OUTPUT_TOOL = "final_result"


class OutOfTurnsError(Exception):
    """The agent reached `max_turns`. Its steps stay recorded, so the same run goes on with a higher limit."""

    def __init__(self, turns: int) -> None:
        super().__init__(
            f"Reached max_turns={turns} without a final answer. Run it again with more to go on from there."
        )
        self.turns = turns


class BadOutputError(AgentError):
    """The model's last answer is not the typed output that was asked for."""


class AgentSettings(Protocol):
    """What the loop reads from an `Agent`."""

    name: str
    model: str
    mcp_servers: "Sequence[MCPServerSpec]"
    max_turns: int
    call_llm: "LLMCallable"
    approval_callback: ApprovalCallback | None
    parallel_tool_calls: bool
    code_mode: bool | CodeLimits
    _tools: list[Tool]

    @property
    def system_prompt(self) -> str: ...


async def run_loop(request: Request[Input, Any], agent: AgentSettings) -> RunResult[Any]:
    history = History(request.extra.get("memory"))
    own: dict[str, Any] = {"approval_callback": agent.approval_callback, "code_mode": agent.code_mode}
    options = request.options.with_defaults(RunOptions(**{name: value for name, value in own.items() if value}))
    async with (
        open_run(
            sdk=SDK,
            name=request.name or agent.name,
            input=history.identity(request.input),
            options=options,
            arguments=request.arguments,
            bad_answer=(BadOutputError,),
        ) as run,
        contextlib.AsyncExitStack() as stack,
    ):
        earlier = run.memory.messages if run.memory else await history.read(run)
        loop = _Loop(agent, run, await _functions(agent, run, stack), request.output_type)
        messages = [*earlier, {"role": "user", "content": jsonable(request.input)}]
        try:
            output, native = await apply_call_wrapper(SDK, loop.answer)(messages)
        except OutOfTurnsError:
            history.add(run, messages[len(earlier) :])
            raise
        history.add(run, messages[len(earlier) :])
        return run.finish(output, native, Memory(messages[len(earlier) :]))


async def _functions(agent: AgentSettings, run: Run, stack: contextlib.AsyncExitStack) -> dict[str, Function]:
    for tool in agent._tools:
        tool.check(run.options)
    functions = [Function.of(tool) for tool in agent._tools]
    for spec in agent.mcp_servers:
        functions += await stack.enter_async_context(mcp_functions(spec))
    check_names(function.name for function in functions)
    if run.options.code_mode:
        run_code = code_tool(functions, run.options, serial=not agent.parallel_tool_calls)
        functions = [Function.of(Tool(run_code, description=run_code.__doc__))]
    return {function.name: function for function in functions}


class _Loop:
    def __init__(self, agent: AgentSettings, run: Run, functions: dict[str, Function], output_type: Any) -> None:
        self._agent = agent
        self._run = run
        self._functions = functions
        self._system = agent.system_prompt
        self._stale = 0  # How many messages, from the first, are sent without their thinking blocks.
        self._schemas = {
            name: {"description": f.description, "parameters": f.parameters} for name, f in functions.items()
        }
        self._output: pydantic.TypeAdapter[Any] | None = None
        if output_type not in (None, str):
            self._output = pydantic.TypeAdapter(for_pydantic(output_type))
            if (schema := self._output.json_schema()).get("type") != "object":
                raise ConfigError("output_type= takes a dataclass, a TypedDict or a pydantic model here.")
            self._schemas[_OUTPUT_TOOL] = {"description": "Give your final answer, and end.", "parameters": schema}

    async def answer(self, messages: list[Json]) -> tuple[object, object]:
        """Add the run's messages to `messages`. Gives the output, and Flyte's `AgentResult`."""
        from flyte.ai.agents import AgentResult

        agent, branch, code = self._agent, self._run.branch(), ""
        for turn in range(1, agent.max_turns + 1):
            answer = await branch.turn(
                Prompt(model=agent.model, instructions=self._system, tools=self._schemas, messages=messages),
                functools.partial(self._ask, messages),
            )
            if not answer.calls or (self._output and [call.name for call in answer.calls] == [_OUTPUT_TOOL]):
                output, text = self._final(answer)
                messages.append({"role": "assistant", "content": text} if answer.calls else llm.to_message(answer))
                return output, AgentResult(code=code, summary=text, attempts=turn)
            messages += [llm.to_message(answer), *await self._results(answer)]
            snippets = (c.args.get("code") for c in answer.calls if c.name == "run_code" and isinstance(c.args, dict))
            code = next(snippets, None) or code
        raise OutOfTurnsError(agent.max_turns)

    async def _ask(self, messages: list[Json]) -> Answer:
        """Call the model. If it refuses the thinking blocks of earlier turns, go on without them."""
        offered = [{"type": "function", "function": {"name": name, **schema}} for name, schema in self._schemas.items()]
        sent = [*map(llm.without_thinking, messages[: self._stale]), *messages[self._stale :]]
        ask = functools.partial(llm.ask, self._agent.call_llm, self._agent.model, self._system, sent, offered or None)
        try:
            if self._agent.call_llm is not llm.call_litellm:  # The user's own function cannot stream.
                return await ask(None)
            return await self._run.branch().stream_or(lambda: ask(self._run.branch().text), lambda: ask(None))
        except Exception as error:
            if self._stale == len(messages) or not llm.is_stale_thinking(error):
                raise
        self._stale = len(messages)
        return await self._ask(messages)

    def _final(self, answer: Answer) -> tuple[object, str]:
        if self._output is None:
            return answer.text, answer.text
        text = dumps(answer.calls[0].args) if answer.calls else answer.text
        try:
            return self._output.validate_json(text), text
        except pydantic.ValidationError as error:
            raise BadOutputError(f"The model's output is not valid. A retry asks again. {error}") from error

    async def _results(self, answer: Answer) -> list[Json]:
        if not self._agent.parallel_tool_calls or len(answer.calls) == 1:
            return [await self._result(call) for call in answer.calls]
        tasks = [asyncio.ensure_future(self._result(call)) for call in answer.calls]
        return await asyncio.gather(*tasks)

    async def _result(self, call: Call) -> Json:
        async def execute() -> Outcome:
            if function := self._functions.get(call.name):
                return await function.invoke(call, None)
            problem = "Call it alone, as your last step." if call.name in self._schemas else "There is no such tool."
            return Outcome(value=f"`{call.name}` did not run. {problem}", failed=True)

        outcome = await self._run.branch().call(call, execute)
        return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": outcome.text}
