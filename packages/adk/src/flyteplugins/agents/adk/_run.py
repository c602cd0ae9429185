"""Build an agent or take the user's, and run it."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from google.adk.agents import LlmAgent, RunConfig
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService, Session, State
from google.adk.workflow import BaseNode
from google.genai import types

from flyteplugins.agents.core import ConfigError, RunResult, fingerprint
from flyteplugins.agents.core.adapter import Request, Run

from . import _codec, _memory
from ._closing import closing
from ._durability import FlyteDurability
from ._invocation import Invocation
from ._keywords import RunnerKeywords
from ._output import output
from ._scope import SDK, Shared
from ._snapshot import SessionStore
from ._tools import tool_factory

Input: TypeAlias = str | types.Content | list[str | types.Part]
Agent: TypeAlias = BaseNode | App

_SERVICES = ("artifact_service", "memory_service", "credential_service")
_SESSION = ("app_name", "user_id", "session_id")


async def run_request(request: Request[Input, Agent]) -> RunResult[Any]:
    request.check_extra(RunnerKeywords.__annotations__)
    message = _message(request.input)
    keywords = SDK.instrument(dict(request.extra))
    app, config = _app(request, keywords), _config(request, keywords)
    for plugin in app.plugins:
        if isinstance(plugin, FlyteDurability):
            request = dataclasses.replace(request, options=request.options.with_defaults(plugin.options))
    app.plugins = [plugin for plugin in app.plugins if not isinstance(plugin, FlyteDurability)]
    if keywords.get("session_service") is not None and not keywords.get("session_id"):
        raise ConfigError("session_service= needs session_id=, and user_id= and app_name= if the session has them.")
    request.check_one_history("session_service")

    # These are added as a digest, since the input is stored and state may hold a token.
    context = {key: keywords[key] for key in (*_SESSION, "state_delta") if keywords.get(key)}
    identity = [_codec.dump(message), fingerprint(context)] if context else _codec.dump(message)
    async with SDK.open_run(request, input=identity, agent_name=_root(app).name) as run:
        answer, session = await _invoke(run, app, message, config, keywords)
        return run.finish(answer, session, run.memory and _memory.exchange(session.events[len(run.memory.messages) :]))


async def _invoke(
    run: Run, app: App, message: types.Content, config: RunConfig, keywords: Mapping[str, Any]
) -> tuple[object, Session]:
    service = keywords.get("session_service")
    store = SessionStore(
        service=InMemorySessionService() if service is None else service,
        app_name=keywords.get("app_name") or app.name,
        user_id=keywords.get("user_id") or "user",
        session_id=keywords.get("session_id") or fingerprint({"run": run.id})[:32],
        create=service is None or bool(keywords.get("auto_create_session")),
        private=service is None,
    )
    if run.memory:
        await _memory.restore(store, run.memory)
    services: dict[str, Any] = {key: keywords[key] for key in _SERVICES if key in keywords}
    services.setdefault("artifact_service", InMemoryArtifactService())
    runner = Runner(
        app=app, app_name=store.app_name, session_service=store.service, auto_create_session=store.create, **services
    )
    state_delta = keywords.get("state_delta")
    arguments = {
        "user_id": store.user_id,
        "session_id": store.session_id,
        "new_message": message,
        "state_delta": copy.deepcopy(state_delta) if run.options.durable else state_delta,
        "run_config": config,
    }
    invocation = Invocation(run, runner, store, shared := Shared())
    async with closing(app):
        await invocation.run(app.plugins, arguments)
    if (session := shared.session) is None:
        await store.service.flush()
        return output(_root(app), invocation.events, invocation.scope), await store.read()
    answer = output(_root(app), session.added, invocation.scope)
    if not (store.private or run.forked):
        return answer, session.stored
    state = {key: value for key, value in session.session.state.items() if not key.startswith(State.TEMP_PREFIX)}
    return answer, session.session.model_copy(update={"state": state})


def _message(input: object) -> types.Content:
    if isinstance(input, types.Content):
        return input.model_copy(deep=True)
    items = [input] if isinstance(input, str) else input
    if not (isinstance(items, list) and items and all(isinstance(item, str | types.Part) for item in items)):
        raise ConfigError(
            f"The input must be text, a `types.Content` or a list of parts, not a {type(input).__name__}. "
            "A live session has no turns to record: run it with ADK's `Runner.run_live`."
        )
    parts = [types.Part(text=item) if isinstance(item, str) else item.model_copy(deep=True) for item in items]
    return types.Content(role="user", parts=parts)


def _config(request: Request[Input, Agent], keywords: Mapping[str, Any]) -> RunConfig:
    config = RunConfig.model_validate(keywords.get("run_config") or {})
    return config.model_copy(update={"max_llm_calls": request.max_turns}) if request.max_turns else config


def _app(request: Request[Input, Agent], keywords: Mapping[str, Any]) -> App:
    given = request.agent
    agent = _agent(request, given.root_agent if isinstance(given, App) else given)
    app = given if isinstance(given, App) else App.model_construct(name=agent.name)
    return app.model_copy(update={"root_agent": agent, "plugins": [*app.plugins, *(keywords.get("plugins") or ())]})


def _agent(request: Request[Input, Agent], agent: BaseNode | None) -> BaseNode:
    if agent is None:
        name = re.sub(r"\W|^(?=\d|user$)", "_", request.name or "agent", flags=re.ASCII)  # ADK takes identifiers only.
        return LlmAgent(
            name=name,
            model=request.model or "",
            instruction=request.instructions or "",
            output_schema=None if request.output_type is str else request.output_type,
            tools=tool_factory.convert(request.tools),
        )
    if not isinstance(agent, BaseNode):
        raise ConfigError(f"agent= takes an ADK agent or an `App`, not a {type(agent).__name__}.")
    if isinstance(agent, LlmAgent):
        tools = tool_factory.convert(request.tools, existing=agent.tools)
        return agent.clone({"tools": tools}) if request.tools else agent
    if request.tools:
        raise ConfigError(f"A {type(agent).__name__} has no tools to add tools= to. Give them to its sub-agents.")
    return agent


def _root(app: App) -> BaseNode:
    assert app.root_agent is not None
    return app.root_agent
