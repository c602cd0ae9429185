"""The SDK's `query`, as a durable run."""

import functools
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any, Unpack

import claude_agent_sdk as sdk

from flyteplugins.agents.core import ConfigError, RunResult
from flyteplugins.agents.core.adapter import AgentKeywords, Entrypoints, Relay

from . import _refusals, _trio, _trio_program
from ._messages import Emit
from ._prompts import Prompts
from ._run import Input, run_request


async def query(
    *,
    prompt: str | AsyncIterable[dict[str, Any]],
    options: sdk.ClaudeAgentOptions | None = None,
    transport: None = None,
    **keywords: Unpack[AgentKeywords],
) -> AsyncGenerator[sdk.Message, None]:
    """Run the SDK's `query` durably, and yield the SDK's own messages. A retry yields the recorded ones first.

    The run has been recorded as finished by the time that its last `ResultMessage` is yielded. Closing the iterator
    before that leaves the run unfinished, and the same call resumes it.

    Args:
        prompt: The user's message, or a stream of the SDK's user messages.
        options: The SDK's options. They are never changed.
        transport: Refused. A durable run needs the CLI to be a process of its own.
        **keywords: `run_id`, `labels`, `budget`, `folder`, `tools` and the other `AgentKeywords`, as for `run_agent`.

    Raises:
        ResultError: As in the SDK, after a `ResultMessage` that reports an error.
        AgentError: As from `run_agent`.

    Example:
        ```python
        async for message in query(prompt="Fix the failing test.", options=options, run_id="fix-17"):
            print(message)
        ```
    """
    check_arguments("query", transport, keywords)
    options, keywords = _trio_program.adapt(options or sdk.ClaudeAgentOptions(), keywords)
    _refusals.check_checkpointing(options, keywords)
    messages: Any = _messages(_trio_program.adapt_prompt(prompt), options, keywords)

    async def next_message() -> sdk.Message | None:
        return await anext(messages, None)

    async def close() -> None:
        if not messages.ag_running:  # Under trio, its cancellation may still be on the way. That closes it too.
            await messages.aclose()

    try:
        while message := await _trio.on_asyncio(next_message()):
            yield message
    finally:
        await _trio.on_asyncio(close(), shield=True)


async def _messages(
    prompt: Input, options: sdk.ClaudeAgentOptions, keywords: AgentKeywords
) -> AsyncGenerator[sdk.Message, None]:
    prompts = Prompts() if isinstance(prompt, AsyncIterable) else None
    run = functools.partial(run_for_program, prompt, options, keywords, prompts)
    async with Relay[sdk.Message, RunResult[Any]](run) as messages:
        has_result = False
        try:
            async for message in messages:
                is_result = isinstance(message, sdk.ResultMessage)
                if is_result and (prompts is None or (prompts.is_closed and prompts.is_idle)):
                    await _wait_for_end(messages)
                has_result = is_result
                yield message
        except GeneratorExit:
            if has_result and prompts and prompts.is_idle:  # The program has left its stream of prompts open.
                prompts.close()
                await _wait_for_end(messages)
            raise
        await messages.result()


async def _wait_for_end(messages: Relay[sdk.Message, RunResult[Any]]) -> None:
    try:
        await messages.result()
    except sdk.ResultError:
        return  # The SDK raises this only after it has yielded the result.


async def run_for_program(
    prompt: Input | None,
    options: sdk.ClaudeAgentOptions,
    keywords: AgentKeywords,
    prompts: Prompts | None,
    emit: Emit,
) -> RunResult[Any]:
    """Run an agent whose messages go to `emit`. A client passes no `prompt`, and adds to `prompts` itself."""
    entrypoints = Entrypoints[Any, Any](functools.partial(run_request, emit=emit, prompts=prompts))
    return await entrypoints.run_agent_result(prompt, options=options, **keywords)


def check_arguments(entry: str, transport: object, keywords: AgentKeywords) -> None:
    if unknown := sorted(keywords.keys() - AgentKeywords.__annotations__.keys()):
        raise TypeError(f"{entry}() got an unexpected keyword argument {unknown[0]!r}")
    if transport is not None:
        raise ConfigError(
            "transport= cannot be recorded, since its CLI would not send its requests through the recording gateway. "
            f"To choose the CLI, set cli_path in the options. Otherwise use the SDK's own {entry}."
        )
