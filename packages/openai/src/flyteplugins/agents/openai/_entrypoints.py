"""The four ways to run an agent. The overloads give the output's type."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, TypeVar, Unpack, overload

from agents import Agent

from flyteplugins.agents.core import AgentEvent, RunResult
from flyteplugins.agents.core.adapter import Entrypoints

from ._keywords import RunKeywords
from ._run import Input, run_request

T = TypeVar("T")

entrypoints = Entrypoints(run_request)


@overload
async def run_agent(
    input: Input, *, agent: None = None, output_type: type[T], **keywords: Unpack[RunKeywords]
) -> T: ...
@overload
async def run_agent(
    input: Input, *, agent: None = None, output_type: None = None, **keywords: Unpack[RunKeywords]
) -> str: ...
@overload
async def run_agent(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any: ...
async def run_agent(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any:
    """Run an OpenAI Agents SDK agent durably, and return its final output.

    Args:
        input: The user's message, a list of input items, or the `RunState` of a run that has paused.
        agent: An `agents.Agent` that you built. It is never changed.
        output_type: The type of a structured output, when no `agent` is given.
        **keywords: `model`, `instructions` and `tools` build an agent. `run_id`, `on_drift`, `memory_key`, `labels`,
            `budget`, `on_wait` and the other `AgentKeywords` control the run. The rest, such as `context` and
            `session`, go to `Runner.run`.

    Raises:
        ConfigError: An argument is invalid, or the run uses something that cannot be recorded.
        DriftError: This attempt differs from the recorded one, and `on_drift` does not allow that.
        OutcomeUnknownError: A tool with `retry_safe=False` was running when an earlier attempt died.
        RunConflictError: Another process is working on the same run.
        BudgetExceededError: The run has used up its `budget`. It goes on if you call it again with a larger one.
        RunCancelledError: `Runs.cancel` has ended the run.
        RunSuspended: With `on_wait="suspend"`, the run has to wait. Call it again once the wait has ended.

    Example:
        ```python
        answer = await run_agent("Refund order 42.", model="gpt-5", tools=[refund], run_id="order-42")
        ```
    """
    return await entrypoints.run_agent(input, agent=agent, output_type=output_type, **keywords)


@overload
def run_agent_sync(input: Input, *, agent: None = None, output_type: type[T], **keywords: Unpack[RunKeywords]) -> T: ...
@overload
def run_agent_sync(
    input: Input, *, agent: None = None, output_type: None = None, **keywords: Unpack[RunKeywords]
) -> str: ...
@overload
def run_agent_sync(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any: ...
def run_agent_sync(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any:
    """Run an agent durably from sync code, and return its final output.

    It takes the same arguments as `run_agent`, and raises the same errors.

    Example:
        ```python
        answer = run_agent_sync("Hello.", model="gpt-5", run_id="greeting")
        ```
    """
    return entrypoints.run_agent_sync(input, agent=agent, output_type=output_type, **keywords)


@overload
async def run_agent_result(
    input: Input, *, agent: None = None, output_type: type[T], **keywords: Unpack[RunKeywords]
) -> RunResult[T]: ...
@overload
async def run_agent_result(
    input: Input, *, agent: None = None, output_type: None = None, **keywords: Unpack[RunKeywords]
) -> RunResult[str]: ...
@overload
async def run_agent_result(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> RunResult[Any]: ...
async def run_agent_result(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> RunResult[Any]:
    """Run an agent durably, and return its output with its usage, its run id and the SDK's own result.

    It takes the same arguments as `run_agent`, and raises the same errors.

    Example:
        ```python
        result = await run_agent_result("Hello.", model="gpt-5", run_id="greeting")
        print(result.output, result.usage)
        ```
    """
    return await entrypoints.run_agent_result(input, agent=agent, output_type=output_type, **keywords)


async def stream_agent(
    input: Input, *, agent: Agent[Any] | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> AsyncGenerator[AgentEvent, None]:
    """Run an agent durably, and yield its events. The last is `agent_end`, with the result in `data["result"]`.

    It takes the same arguments as `run_agent`, and raises the same errors. Closing the iterator cancels the run.

    Example:
        ```python
        async for event in stream_agent("Hello.", model="gpt-5", run_id="greeting"):
            print(event.type, event.data)
        ```
    """
    events = entrypoints.stream_agent(input, agent=agent, output_type=output_type, **keywords)
    async with contextlib.aclosing(events):
        async for event in events:
            yield event


entrypoints.register(run_agent, run_agent_sync, run_agent_result, stream_agent)
