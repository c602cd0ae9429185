"""Build an agent or take the user's, and run it."""

import copy
import dataclasses
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import agents
from agents import Agent, AgentsException, ItemHelpers, RunConfig, RunContextWrapper, RunState, TResponseInputItem

from flyteplugins.agents.core import ConfigError, RunResult
from flyteplugins.agents.core.adapter import Memory, Request, Run, to_json

from . import _pauses, _refusals, _sdk, _session
from ._graph import SDK, AgentCopies
from ._sandbox import Workspaces
from ._tools import tool_factory

Input: TypeAlias = str | list[TResponseInputItem] | RunState[Any]
# Takes the run's copies and then the arguments of `Runner.run`, and gives the SDK's result.
Start: TypeAlias = Callable[..., Awaitable[Any]]

_RUN_KEYWORDS = inspect.signature(agents.Runner.run).parameters.keys() - {"starting_agent", "input", "max_turns"}


async def run_whole(copies: AgentCopies, agent: Agent[Any], input: Input, **keywords: Any) -> agents.RunResult:
    result = await SDK.wrap_call(agents.Runner.run)(agent, input, **keywords)
    await copies.restore_originals(result, agent, is_paused=bool(result.interruptions))
    return result


async def run_request(
    request: Request[Input, Agent[Any]], start: Start = run_whole, runner_keywords: Mapping[str, Any] | None = None
) -> RunResult[Any]:
    """Run a call of `run_agent` or, if there are `runner_keywords`, one of `Runner`."""
    request.check_extra(_RUN_KEYWORDS)
    request.check_one_history("session", "conversation_id", "previous_response_id")
    agent, keywords = _agent(request), {**request.extra, **(runner_keywords or {})}
    if request.max_turns is not None:
        keywords["max_turns"] = request.max_turns
    keywords = SDK.instrument(keywords)
    given = keywords.get("run_config")
    config = keywords["run_config"] = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
    _refusals.check_run(request.input, keywords, request.options)

    state = request.input if isinstance(request.input, RunState) else None
    identity = _identify(request.input, keywords)
    if state:
        request = dataclasses.replace(request, options=await _pauses.with_own_id(request.options, identity))
    workspaces = Workspaces(agent, config, state)
    try:
        async with SDK.open_run(
            _with_bare_context(request),
            input=identity,
            agent_name=agent.name,
            # As part of the input, an id that is made up at each start would begin a new run, and repeat the work.
            context={"session_id": _session.identify(keywords.get("session")) or None},
            default_folder=workspaces.folder,
        ) as run:
            # A memory holds only whole exchanges, so a run that has one cannot end with open calls.
            pauses = runner_keywords is not None and run.leaves_pauses_to_sdk and not run.memory
            copies = AgentCopies(run, pauses=pauses)
            return await _attempt(run, copies, start, agent, request.input, copies.keywords(keywords, workspaces))
    finally:
        # The SDK closes a provider only if it made the config.
        if given is None or (isinstance(given, dict) and "model_provider" not in given):
            await config.model_provider.aclose()


async def _attempt(
    run: Run, copies: AgentCopies, start: Start, agent: Agent[Any], input: Input, keywords: dict[str, Any]
) -> RunResult[Any]:
    asked = [] if isinstance(input, RunState) else ItemHelpers.input_to_new_input_list(input)
    if isinstance(input, RunState):
        _pauses.claim(input, run)
        input = await copies.resume(input, agent)
    elif run.memory:
        input = [*run.memory.messages, *asked]
    try:
        result = await start(copies, copies.agent(agent), input, **keywords)
    except AgentsException as error:
        copies.restore_in_error(error)
        raise
    added = run.memory and Memory(to_json([*asked, *(item.to_input_item() for item in result.new_items)]))
    return run.finish(result.final_output, result, added)


def _identify(input: Input, keywords: Mapping[str, Any]) -> Any:
    """Return the input, with whatever else says which conversation it belongs to."""
    identity = _pauses.identify(input) if isinstance(input, RunState) else input
    if previous := keywords.get("previous_response_id"):
        identity = [previous, identity]
    if _session.identify(keywords.get("session")):
        identity = {"session": True, "input": identity}
    return identity


def _with_bare_context(request: Request[Input, Agent[Any]]) -> Request[Input, Agent[Any]]:
    """Give core the object that tools will get as their context, which may be within a wrapper or a state."""
    context = request.extra.get("context")
    if isinstance(context, RunContextWrapper):
        context = context.context
    elif context is None and isinstance(request.input, RunState):
        context = _sdk.state_context(request.input)
    return dataclasses.replace(request, extra={**request.extra, "context": context})


def _agent(request: Request[Input, Agent[Any]]) -> Agent[Any]:
    if request.agent is None:
        return Agent(
            name=request.name or "agent",
            model=request.model,
            instructions=request.instructions,
            output_type=request.output_type,
            tools=tool_factory.convert(request.tools),
        )
    if not isinstance(request.agent, Agent):
        raise ConfigError(
            f"agent= takes an `agents.Agent`, not a {type(request.agent).__name__}. Realtime sessions and voice "
            "pipelines have no turns to record: run them with the SDK itself."
        )
    if not request.tools:
        return request.agent
    agent = copy.copy(request.agent)
    agent.tools = tool_factory.convert(request.tools, existing=agent.tools)
    return agent
