"""Build an agent or take the user's, and run it."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import replace
from typing import Any, TypeAlias

import claude_agent_sdk as sdk

from flyteplugins.agents.core import ConfigError, RunResult, Tokens
from flyteplugins.agents.core.adapter import Answer, Json, Prompt, Request, Run, unrecordable

from . import (
    _builtin,
    _code,
    _codec,
    _gateway,
    _options,
    _permissions,
    _provider,
    _questions,
    _refusals,
    _sdk,
    _settings,
    _stored_session,
    _trio,
)
from ._builtin import Builtin
from ._dispatch import Dispatcher
from ._hooks import Hooks
from ._messages import Emit, Messages
from ._output import Output
from ._process import run_cli
from ._prompts import Prompts, check_recordable
from ._session import SDK, Session
from ._stored_session import StoredSession
from ._tools import core_tool_of, tool_factory

Input: TypeAlias = str | list[dict[str, Any]] | AsyncIterable[dict[str, Any]]
_Prompt: TypeAlias = str | list[Json] | Prompts


async def run_request(
    request: Request[Any, sdk.ClaudeAgentOptions], *, emit: Emit | None = None, prompts: Prompts | None = None
) -> RunResult[Any]:
    """Run an agent. `emit` gets the SDK's messages. A client passes its `prompts` in place of an input."""
    if prompts is None and not isinstance(request.input, AsyncIterable):
        _check_input(request.input)
        return await _run(request, request.input, emit)
    prompts = prompts or Prompts()
    async with _reading(request.input, prompts):
        return await _run(request, prompts, emit)


@contextlib.asynccontextmanager
async def _reading(stream: AsyncIterable[Json] | None, prompts: Prompts) -> AsyncIterator[None]:
    """Pass a stream's prompts on while the block runs, which starts once there is one."""
    reading = asyncio.ensure_future(prompts.add_all(stream) if stream else asyncio.sleep(0))
    try:
        await prompts.until(lambda: prompts.has_first or prompts.is_closed)
        if not prompts.has_first:
            raise prompts.error or ConfigError("The stream of prompts is empty.")
        yield
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


async def _run(request: Request[Any, sdk.ClaudeAgentOptions], prompt: _Prompt, emit: Emit | None) -> RunResult[Any]:
    output, given = Output(request.output_type), [item for item in request.tools if isinstance(item, Builtin)]
    tools = tool_factory.convert(item for item in request.tools if not isinstance(item, Builtin))
    options, builtins = _builtin.add_to(output.add_to(_options.from_request(request)), given)
    options = SDK.instrument(options)
    refusal = _check_options(request, options, has_builtins=bool(builtins))
    first = prompt.first if isinstance(prompt, Prompts) else prompt
    if not refusal and not options.verbatim_prompts:
        check_recordable(first)

    history = {name: value for name in _stored_session.OPTIONS if (value := getattr(options, name))}
    identity = {"prompt": first, **history} if history else first
    async with contextlib.AsyncExitStack() as stack, SDK.open_run(request, input=identity) as run:
        if refusal and run._attempt.meters:  # The budget may be that of a job or a run around this one.
            raise ConfigError(
                f"budget= works only for a run whose turns can be counted. {refusal[0]} bypasses the gateway that "
                f"counts them. {refusal[1]} Or drop the budget, and use the SDK's max_budget_usd=."
            )
        for core_tool in filter(None, map(core_tool_of, tools)):
            core_tool.check(run.options)
        for builtin in builtins.values():
            builtin.check(run.options)
        if run.options.code_mode:
            options, tools = await _code.apply_code_mode(stack, options, tools, builtins, run.options)
        if emit and options.can_use_tool and run.leaves_pauses_to_sdk:
            options = replace(options, can_use_tool=_permissions.denying_on_error(options.can_use_tool))
        session = Session(run, options, builtins)
        stack.enter_context(_trio.stopping_with(session.stop))
        dispatcher = Dispatcher(session, options, [tool.name for tool in tools if core_tool_of(tool)])
        options = _options.with_tools(options, {tool.name: tool for tool in tools}, dispatcher.run_in_process)
        if refusal:
            result = await _unrecorded(run, session, prompt, options, emit)
        else:
            result = await _recorded(run, session, dispatcher, prompt, options, emit)
        # A program that reads the SDK's messages sees for itself whether there is a structured output.
        value = output.read(result, options) if emit is None else result.structured_output or result.result or ""
        await session.record_end(result)
        return run.finish(value, result, run.memory and session.exchange())


def _check_options(
    request: Request[Any, Any], options: sdk.ClaudeAgentOptions, *, has_builtins: bool
) -> tuple[str, str] | None:
    """Refuse what cannot be done. Returns what keeps a run with `durable=False` from using the gateway, if anything."""
    if request.options.memory_key is not None and _resumes(options):
        name = "resume" if options.resume else "continue_conversation"
        raise ConfigError(f"memory_key= and {name}= each give the conversation so far. Pass one of them.")
    if not (refusal := _refusals.find(options)):
        return None
    if request.options.durable:
        raise unrecordable(*refusal)
    if has_builtins or request.options.memory_key is not None:
        name, (what, instead) = "builtin()" if has_builtins else "memory_key=", refusal
        raise ConfigError(f"{name} works only for a run that could be recorded. {what} cannot be recorded. {instead}")
    return refusal


async def _recorded(
    run: Run,
    session: Session,
    dispatcher: Dispatcher,
    prompt: _Prompt,
    options: sdk.ClaudeAgentOptions,
    emit: Emit | None,
) -> sdk.ResultMessage:
    _refusals.warn_of_missing_tools(options)
    if emit:  # Only a program that reads the SDK's messages sees the difference.
        _refusals.warn_of_foreground_agents(options)
    stored, prompts = StoredSession(run, options), prompt if isinstance(prompt, Prompts) else None
    messages = Messages(session, stored, options, emit, prompts)
    if prompts:
        prompts.is_verbatim = options.verbatim_prompts
        session.take_several_prompts(prompts.await_interrupt)
    async with (
        _provider.client(_settings.environment(options)) as provider,
        stored.opened(options) as options,
        contextlib.aclosing(session),
        _gateway.serving(provider, stored.cli_id, session.answer) as url,
    ):
        session.main.is_resumed = stored.is_resumed
        hooks = Hooks(session, dispatcher, options.hooks, stored.id, prompts)
        options = _options.through_gateway(options, url, hooks.matchers)
        if options.can_use_tool:
            options = replace(options, can_use_tool=dispatcher.can_use_tool)
        elif _questions.is_asked_for(options):
            options, session.control.denies_prompts = replace(options, permission_prompt_tool_name="stdio"), True
        try:
            await run_cli(session, prompt, options, messages.handle)
        except BaseException:
            await messages.save_unfinished()
            raise
        await messages.save_session()
    assert messages.result is not None
    return messages.result


async def _unrecorded(
    run: Run, session: Session, prompt: _Prompt, options: sdk.ClaudeAgentOptions, emit: Emit | None
) -> sdk.ResultMessage:
    """Run without the gateway. Single turns cannot be seen then, so the whole query counts as one turn."""
    branch, answers, results = run.branch(), set[str | None](), list[sdk.ResultMessage]()

    async def handle(frame: Json) -> None:
        if frame.get("sdk_host_only") or (message := _sdk.parse_message(frame)) is None:
            return
        if isinstance(message, sdk.AssistantMessage):
            answers.add(message.message_id)
        elif isinstance(message, sdk.ResultMessage):
            results.append(message)
        elif isinstance(message, sdk.StreamEvent) and (text := message.event.get("delta", {}).get("text")):
            branch.text(text)
        if isinstance(prompt, Prompts):
            prompt.follow(frame)
        if emit and (options.include_partial_messages or not isinstance(message, sdk.StreamEvent)):
            emit(message)

    async def ask() -> Answer:
        partial = options.include_partial_messages or run.streaming
        await run_cli(session, prompt, replace(options, include_partial_messages=partial), handle)
        # `model_usage` has the sub-agents' tokens too, but also those of the earlier queries of a resumed session.
        per_prompt = (_codec.to_tokens(result.usage or {}, requests=0) for result in results)
        used = per_prompt if _resumes(options) else map(_model_tokens, (results[-1].model_usage or {}).values())
        tokens = sum(used, Tokens(requests=len(answers)))
        return Answer(payload=None, text=results[-1].result or "", tokens=tokens)

    await branch.turn(Prompt(model=options.model or "default"), ask)
    return results[-1]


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


def _check_input(input: object) -> None:
    if isinstance(input, list):
        fits = bool(input) and all(isinstance(block, dict) and block.keys() & {"text", "source"} for block in input)
    else:
        fits = isinstance(input, str) and bool(input.strip())
    if not fits:
        raise ConfigError(
            'The input must be text, or a list of content blocks such as {"type": "text", "text": ...}. '
            f"This {type(input).__name__} is empty or is something else."
        )
