import contextlib
import itertools
import runpy
from pathlib import Path

import pytest
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types

from flyteplugins.agents.adk import FlyteDurability
from flyteplugins.agents.core.testing import World
from flyteplugins.agents.core.testing._world import CrashedError

DRIVERS = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))


@pytest.fixture
def worlds(tmp_path):
    """Makes worlds that share nothing."""
    numbers = itertools.count()
    return lambda driver="GeminiApi": World(DRIVERS[driver](), tmp_path / str(next(numbers)))


@pytest.fixture
def world(worlds):
    with worlds() as world:
        yield world


@pytest.fixture
def crash_everywhere(worlds):
    """Runs `keywords(world)` uncrashed, and with a crash before each step. Gives the uncrashed world and result.

    Requests and executions are compared as sets, since agents that run side by side have no order.
    """

    def facts(world, result):
        transcript = world.transcript()
        requests, executions = (sorted(map(repr, transcript[part])) for part in ("requests", "executions"))
        session = result.native
        events = [(event.author, event.actions.model_dump(exclude_defaults=True)) for event in session.events]
        return result.output, result.usage.total_tokens, session.state, events, requests, executions

    async def check(keywords):
        with worlds() as uncrashed:
            result = await uncrashed.run_with({**keywords(uncrashed), "run_id": "order-42"})
            expected = facts(uncrashed, result)
        assert (uncrashed.provider.refused, result.usage.requests) == ([], len(uncrashed.provider.answered))
        for step in range(1, uncrashed.steps):
            with worlds() as world:
                await world.crash(step, world.run_with({**keywords(world), "run_id": "order-42"}))
                resumed = await world.run_with({**keywords(world), "run_id": "order-42", "on_drift": "raise"})
                assert facts(world, resumed) == expected, f"after a crash at step {step}"
        return uncrashed, result

    return check


class Chat:
    """One session, whose services outlast a crash. Each message gets a new runner, as after a restart."""

    def __init__(self, build, *, bare=False, service=None, session_id="s", **options):
        self.build, self.bare, self.options = build, bare, options
        self.service, self.artifacts = service or InMemorySessionService(), InMemoryArtifactService()
        self.where = {"user_id": "u", "session_id": session_id}

    def runner(self):
        app = made if isinstance(made := self.build(), App) else App(name="shop", root_agent=made)
        app.plugins += [] if self.bare else [FlyteDurability(**self.options)]
        return Runner(app=app, session_service=self.service, artifact_service=self.artifacts, auto_create_session=True)

    def stream(self, message="Go.", **keywords):
        content = types.UserContent(message) if message else None
        return self.runner().run_async(**self.where, new_message=content, **keywords)

    async def send(self, message="Go.", **keywords):
        return [event async for event in self.stream(message, **keywords)]

    async def answer(self, events, response):
        """Answer the request at which `events` have paused, as a client does."""
        (call,) = (call for event in events if event.long_running_tool_ids for call in event.get_function_calls())
        result = types.FunctionResponse(id=call.id, name=call.name, response=response)
        return await self.send(types.Part(function_response=result))

    async def session(self):
        return await self.service.get_session(app_name="shop", **self.where)

    async def stored(self):
        """The session's state and events, without the ids and times that differ from run to run."""
        session = await self.session()
        return session.state, [shown(event) for event in session.events]


def shown(event):
    def part_shown(part):
        call, result = part.function_call, part.function_response
        named = (call and call.name) or (result and (result.name, result.response))
        return part.text or named or part.executable_code or part.code_execution_result

    parts = [part_shown(part) for part in (event.content and event.content.parts) or ()]
    actions = event.actions
    summary = actions.compaction and actions.compaction.compacted_content.parts[-1].text
    changes = [actions.state_delta, actions.artifact_delta, actions.route, summary]
    return repr([event.author, event.node_info.name, parts, event.output, *changes, event.error_code])


@pytest.fixture
def chat():
    return Chat


@pytest.fixture
def like_bare(worlds):
    """Has a conversation with the bare SDK, and through the plug-in with a crash before each step and a second try.

    `setup(world)` gives a function that builds the agent. Each message is text, or the answer to a request. Parallel
    work has no order, so without `ordered` everything is compared sorted. Gives the bare world and its last events.
    """

    async def converse(world, chat, messages):
        events, yielded = [], []
        for message in messages:
            while True:
                sending = chat.send(message) if isinstance(message, str) else chat.answer(events, message)
                with contextlib.suppress(CrashedError):
                    events = await world.attempt(sending)
                    break
            yielded += map(shown, events)
        transcript, (state, stored) = world.transcript(), await chat.stored()
        lists = {**transcript, "stored": stored, "yielded": yielded}
        return events, state, {name: list(map(repr, items)) for name, items in lists.items()}

    async def check(setup, messages=("Go.",), *, ordered=True, crashes=None):
        def arranged(lists):
            return {name: items if ordered else sorted(items) for name, items in lists.items()}

        with worlds() as bare:
            events, state, expected = await converse(bare, Chat(setup(bare), bare=True), messages)
        for step in crashes or range(1, bare.steps):
            with worlds() as world:
                world.crash_at(step)
                _, got_state, got = await converse(world, Chat(setup(world), on_drift="raise"), messages)
                assert (got_state, arranged(got)) == (state, arranged(expected)), f"after a crash at step {step}"
        return bare, events

    return check
