"""Build an agent or take the user's, and run it."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import replace
from typing import Any, TypeAlias

import claude_agent_sdk as sdk

from flyteplugins.agents.core import ConfigError, RunResult, Tokens
from flyteplugins.agents.core.adapter import Answer, Json, Prompt, Request, Run, unrecordable

from . import _code, _codec, _gateway, _options, _provider, _refusals, _sdk, _settings
from ._errors import classify_error
from ._hooks import Hooks
from ._output import Output
from ._session import SDK, Session
from ._tools import core_tool_of, tool_factory

Input: TypeAlias = str | list[dict[str, Any]] | AsyncIterable[dict[str, Any]]


async def run_request(request: Request[Input, sdk.ClaudeAgentOptions]) -> RunResult[Any]:
    _check_input(request.input)
    output, tools = Output(request.output_type), tool_factory.convert(request.tools)
    options = SDK.instrument(output.add_to(_options.from_request(request)))
    refusal = _refusals.find(request.input, options)
    if refusal and request.options.durable:
        raise unrecordable(*refusal)
    if refusal and request.options.memory_key is not None:
        what, instead = refusal
        raise ConfigError(
            f"memory_key= works only for a run that could be recorded. {what} cannot be recorded. {instead}"
        )

    identity = request.input if isinstance(request.input, str | list) else None
    async with contextlib.AsyncExitStack() as stack, SDK.open_run(request, input=identity) as run:
        if refusal and run._attempt.meters:  # The budget may be that of a job or a run around this one.
            raise ConfigError(
                f"budget= works only for a run whose turns can be counted. {refusal[0]} bypasses the gateway that "
                f"counts them. {refusal[1]} Or drop the budget, and use the SDK's max_budget_usd=."
            )
        for core_tool in filter(None, map(core_tool_of, tools)):
            core_tool.check(run.options)
        if run.options.code_mode:
            options, tools = await _code.apply_code_mode(stack, options, tools, run.options)
        session = Session(run, options, [tool.name for tool in tools if core_tool_of(tool)])
        options = _options.with_tools(options, {tool.name: tool for tool in tools}, session.run_in_process)
        if refusal:
            result = await _unrecorded(run, session, request.input, options)
        else:
            result = await _recorded(session, request.input, options)
        value = output.read(result, options)
        await session.record_end(result)
        return run.finish(value, result, run.memory and session.exchange())


async def _recorded(session: Session, input: Input, options: sdk.ClaudeAgentOptions) -> sdk.ResultMessage:
    _refusals.warn_of_missing_tools(options)
    session_id = str(uuid.uuid4())
    async with (
        _provider.client(_settings.environment(options)) as provider,
        contextlib.aclosing(session),
        _gateway.serving(provider, session_id, session.answer) as url,
    ):
        options = _options.through_gateway(options, url, session_id, Hooks(session, options.hooks).matchers)
        options = replace(options, can_use_tool=options.can_use_tool and session.can_use_tool)
        return await session.check_result(await _query(session, input, options, session.on_message))


async def _unrecorded(run: Run, session: Session, input: Input, options: sdk.ClaudeAgentOptions) -> sdk.ResultMessage:
    """Run without the gateway. Single turns cannot be seen then, so the whole query counts as one turn."""
    branch, answers, results = run.branch(), set[str | None](), list[sdk.ResultMessage]()
    per_prompt: list[Tokens] = []

    def on_message(message: sdk.Message) -> None:
        if isinstance(message, sdk.AssistantMessage):
            answers.add(message.message_id)
        elif isinstance(message, sdk.ResultMessage):
            per_prompt.append(_codec.to_tokens(message.usage or {}, requests=0))
        elif isinstance(message, sdk.StreamEvent) and (text := message.event.get("delta", {}).get("text")):
            branch.text(text)

    async def ask() -> Answer:
        partial = options.include_partial_messages or run.streaming
        results.append(
            result := await _query(session, input, replace(options, include_partial_messages=partial), on_message)
        )
        # `model_usage` has the sub-agents' tokens too, but also those of the earlier queries of a resumed session.
        used = per_prompt if _resumes(options) else map(_model_tokens, (result.model_usage or {}).values())
        tokens = sum(used, Tokens(requests=len(answers)))
        return Answer(payload=None, text=result.result or "", tokens=tokens)

    await branch.turn(Prompt(model=options.model or "default"), ask)
    return results[0]


def _resumes(options: sdk.ClaudeAgentOptions) -> bool:
    return bool(options.resume or options.continue_conversation or options.extra_args.keys() & {"resume", "continue"})


def _model_tokens(used: Json) -> Tokens:
    read, written = used["cacheReadInputTokens"], used["cacheCreationInputTokens"]
    return Tokens(
        input_tokens=used["inputTokens"] + read + written,
        output_tokens=used["outputTokens"],
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=used.get("thinkingTokens") or 0,
    )


async def _query(
    session: Session, input: Input, options: sdk.ClaudeAgentOptions, on_message: Callable[[sdk.Message], None]
) -> sdk.ResultMessage:
    async def read() -> sdk.ResultMessage:
        result, prompt = None, _one_message(input) if isinstance(input, list) else input
        query = SDK.wrap_call(functools.partial(_sdk.query, session.control))
        async for message in query(prompt=prompt, options=options):
            on_message(message)
            result = message if isinstance(message, sdk.ResultMessage) else result
        if result is None:
            raise sdk.ProcessError("Claude Code ended without a result")
        if result.is_error:
            raise sdk.ResultError(
                f"Claude Code returned an error result: {result.errors or result.result}", vars(result)
            )
        return result

    reading = asyncio.ensure_future(read())
    try:
        either: list[asyncio.Future[Any]] = [reading, session.stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        session.ending = True
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
    if session.stopped.done():
        raise session.stopped.result()
    error = reading.exception()
    if isinstance(error, sdk.ProcessError):
        raise classify_error(error, answered=session.answered) from session.failure
    return reading.result()


async def _one_message(content: list[Json]) -> AsyncIterator[Json]:
    yield {"type": "user", "message": {"role": "user", "content": content}, "parent_tool_use_id": None}


def _check_input(input: object) -> None:
    if isinstance(input, list):
        fits = bool(input) and all(isinstance(block, dict) and block.keys() & {"text", "source"} for block in input)
    else:
        fits = bool(input.strip()) if isinstance(input, str) else isinstance(input, AsyncIterable)
    if not fits:
        raise ConfigError(
            'The input must be text, or a list of content blocks such as {"type": "text", "text": ...}. '
            f"This {type(input).__name__} is empty or is something else."
        )
