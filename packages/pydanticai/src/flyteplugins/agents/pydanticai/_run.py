"""Build an agent or take the user's, and run it."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, TypeAlias

from pydantic_ai import Agent, DeferredToolRequests, ModelMessage, ModelRequest, ModelResponse, UsageLimits, UserContent
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from flyteplugins.agents.core import ConfigError, RunResult
from flyteplugins.agents.core.adapter import Request, RunOptions

from . import _codec, _identity, _refusals
from ._durability import FlyteDurability, for_one_run
from ._recording import SDK, Recording, find, opened_run
from ._tools import tool_factory

Input: TypeAlias = str | Sequence[UserContent] | None
_Request: TypeAlias = Request[Input, AbstractAgent[Any, Any]]

_SET_BY_ADAPTER = {"self", "user_prompt", "model", "instructions", "output_type", "run_id"}
_RUN_KEYWORDS = inspect.signature(Agent.run).parameters.keys() - _SET_BY_ADAPTER


async def run_request(request: _Request) -> RunResult[Any]:
    request.check_extra(_RUN_KEYWORDS)
    request.check_one_history("message_history", "conversation")
    agent = _agent(request)
    keywords = SDK.instrument(_keywords(request))
    capabilities = list(keywords.pop("capabilities", None) or ())
    roots = [agent.root_capability, *(item for item in capabilities if isinstance(item, AbstractCapability))]
    own = [found for root in reversed(roots) if (found := find(root, FlyteDurability))]
    if not own:
        capabilities.append(for_one_run() if request.options.durable else Recording(request.options))
    options = functools.reduce(RunOptions.with_defaults, (one._options for one in own), request.options)
    name = next((one._given_name for one in own if one._given_name), agent.name)

    conversation = keywords.get("conversation")
    history = (conversation.messages if conversation else keywords.get("message_history")) or ()
    request = dataclasses.replace(request, options=await _identity.for_continuation(options, history))
    given, keyword = _input(request.input, history), "message_history" if history else None
    async with SDK.open_run(request, input=given, agent_name=name, history_keyword=keyword) as run:
        start = SDK.wrap_call(agent.run)
        if run.memory and run.memory.messages:
            keywords["message_history"] = _codec.from_memory(run.memory)
            capabilities.append(ReinjectSystemPrompt())
        token = opened_run.set(run)
        try:
            result = await start(request.input, capabilities=capabilities, **keywords)
        finally:
            opened_run.reset(token)
        if run.memory and isinstance(result.output, DeferredToolRequests):
            raise _refusals.pause_with_memory("A tool that raises CallDeferred")
        return run.finish(result.output, result, run.memory and _codec.to_memory(result.new_messages()))


def _agent(request: _Request) -> AbstractAgent[Any, Any]:
    if request.agent is None:
        if request.model is None and not (request.extra.get("capabilities") or request.extra.get("spec")):
            raise ConfigError('Pydantic AI has no default model. Pass model=, such as "openai:gpt-5", or agent=.')
        return Agent(
            request.model,
            name=request.name or "agent",
            instructions=request.instructions,
            output_type=str if request.output_type is None else request.output_type,
        )
    if not isinstance(request.agent, AbstractAgent):
        raise ConfigError(f"agent= takes a `pydantic_ai.Agent`, not a {type(request.agent).__name__}.")
    return request.agent


def _keywords(request: _Request) -> dict[str, Any]:
    # The SDK would name a nameless agent after one of our variables.
    keywords: dict[str, Any] = {"infer_name": False, **request.extra}
    toolsets = [item for item in request.tools if isinstance(item, AbstractToolset)]
    if tools := tool_factory.convert(item for item in request.tools if not isinstance(item, AbstractToolset)):
        toolsets.append(FunctionToolset(tools))
    if toolsets:
        keywords["toolsets"] = [*(keywords.get("toolsets") or ()), *toolsets]
    if request.max_turns is not None:
        limits = keywords.get("usage_limits") or UsageLimits()
        keywords["usage_limits"] = dataclasses.replace(limits, request_limit=request.max_turns)
    return keywords


def _input(prompt: Input, history: Sequence[ModelMessage]) -> object:
    if not (prompt is None or isinstance(prompt, str | list | tuple)):
        raise ConfigError(f"The input must be text or a list of text and files, not a {type(prompt).__name__}.")
    if isinstance(prompt, list | tuple) and any(isinstance(item, ModelRequest | ModelResponse) for item in prompt):
        raise ConfigError("The input must be only the user's new message. Pass earlier messages as message_history=.")
    return _codec.to_input(prompt, history)
