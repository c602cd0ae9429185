"""The four ways to run an agent. The overloads give the output's type."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, TypeVar, Unpack, overload

from .._events import AgentEvent
from .._keywords import AgentKeywords
from .._usage import RunResult
from .agent import Agent, EarlierMessages, entrypoints
from .loop import Input

T = TypeVar("T")


class RunKeywords(AgentKeywords, total=False):
    """The keywords of the native `run_agent`.

    Attributes:
        model: A LiteLLM model name.
        instructions: The system prompt.
        memory: The earlier messages, or a `MemoryStore`, to which the new ones are added.
    """

    model: str | None
    instructions: str | None
    memory: EarlierMessages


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
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any: ...
async def run_agent(
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any:
    """Run the native agent durably, and return its final output.

    Args:
        input: The user's message, as text or a list of content parts.
        agent: An `Agent` that you built. It is never changed.
        output_type: The type of a structured output, when no `agent` is given.
        **keywords: `model`, `instructions` and `tools` build an agent. `run_id`, `on_drift`, `memory_key`, `labels`,
            `budget`, `on_wait` and the other `AgentKeywords` control the run. `memory` gives the earlier messages.

    Raises:
        ConfigError: An argument is invalid, or the run uses something that cannot be recorded.
        DriftError: This attempt differs from the recorded one, and `on_drift` does not allow that.
        OutcomeUnknownError: A tool with `retry_safe=False` was running when an earlier attempt died.
        RunConflictError: Another process is working on the same run.
        BudgetExceededError: The run has used up its `budget`. It goes on if you call it again with a larger one.
        RunCancelledError: `Runs.cancel` has ended the run.
        RunSuspended: With `on_wait="suspend"`, the run has to wait. Call it again once the wait has ended.
        OutOfTurnsError: The agent reached `max_turns` without a final answer.

    Example:
        ```python
        answer = await run_agent("Refund order 42.", model="claude-haiku-4-5", tools=[refund], run_id="order-42")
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
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any: ...
def run_agent_sync(
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> Any:
    """Run an agent durably from sync code, and return its final output.

    It takes the same arguments as `run_agent`, and raises the same errors.

    Example:
        ```python
        answer = run_agent_sync("Hello.", model="claude-haiku-4-5", run_id="greeting")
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
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> RunResult[Any]: ...
async def run_agent_result(
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> RunResult[Any]:
    """Run an agent durably, and return its output with its usage, its run id and Flyte's `AgentResult`.

    It takes the same arguments as `run_agent`, and raises the same errors.

    Example:
        ```python
        result = await run_agent_result("Hello.", model="claude-haiku-4-5", run_id="greeting")
        print(result.output, result.usage)
        ```
    """
    return await entrypoints.run_agent_result(input, agent=agent, output_type=output_type, **keywords)


async def stream_agent(
    input: Input, *, agent: Agent | None = None, output_type: Any = None, **keywords: Unpack[RunKeywords]
) -> AsyncGenerator[AgentEvent, None]:
    """Run an agent durably, and yield its events. The last is `agent_end`, with the result in `data["result"]`.

    It takes the same arguments as `run_agent`, and raises the same errors. Closing the iterator cancels the run.

    Example:
        ```python
        async for event in stream_agent("Hello.", model="claude-haiku-4-5", run_id="greeting"):
            print(event.type, event.data)
        ```
    """
    events = entrypoints.stream_agent(input, agent=agent, output_type=output_type, **keywords)
    async with contextlib.aclosing(events):
        async for event in events:
            yield event


entrypoints.register(run_agent, run_agent_sync, run_agent_result, stream_agent)
