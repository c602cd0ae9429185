"""ADK's own commands, as real processes that are killed in the middle of a request."""

import asyncio
import contextlib
import json
import socket
import sys

import httpx
import pytest
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from flyteplugins.agents.core.testing._world import calling

pytestmark = pytest.mark.exhaustive

ADK = (sys.executable, "-m", "google.adk.cli")
AGENT = """
from google.adk.agents import LlmAgent
from google.adk.apps import App

from flyteplugins.agents.adk import FlyteDurability
from flyteplugins.agents.core.testing._ledger import act


def lookup(order: str) -> str:
    return act("lookup", order=order)


def refund(order: str) -> str:
    return act("refund", order=order)


agent = LlmAgent(name="support", model="gemini-3.5-flash", tools=[lookup, refund])
app = App(name="shop", root_agent=agent, plugins=[FlyteDurability()])
"""
WHOLE = ["Refund it.", "call lookup", "result lookup", "call refund", "result refund", "All done"]


@pytest.fixture
def agents(world):
    (folder := world.folder / "agents" / "shop").mkdir(parents=True)
    (folder / "agent.py").write_text(AGENT)
    world.script, world.driver = calling("lookup", "refund"), None
    return folder.parent


async def stored(agents, user, session_id="s"):
    def shown(part):
        call, result = part.function_call, part.function_response
        return f"call {call.name}" if call else f"result {result.name}" if result else part.text.partition(",")[0]

    service = SqliteSessionService(str(agents / "shop" / ".adk" / "session.db"))
    session = await service.get_session(app_name="shop", user_id=user, session_id=session_id)
    return [shown([part for part in event.content.parts if part.text != ""][-1]) for event in session.events]


@contextlib.asynccontextmanager
async def api_server(world, agents, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = (*ADK, "api_server", "--port", str(port), "--no-reload", *options, str(agents))
    server = asyncio.ensure_future(world.process(*command))
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
            while True:
                with contextlib.suppress(httpx.TransportError):
                    await client.get("/list-apps")
                    break
                assert not (await asyncio.wait([server], timeout=0.1))[0], server.result()
            yield client, server
    finally:
        server.cancel()
        await asyncio.wait([server])


@pytest.mark.parametrize("options", [(), ("--extra_plugins", "flyteplugins.agents.adk.FlyteDurability")])
async def test_api_server_finishes_the_request_that_it_was_killed_in(world, agents, options):
    if options:
        (agents / "shop" / "agent.py").write_text(AGENT.replace("plugins=[FlyteDurability()]", "plugins=[]"))
    message = {"role": "user", "parts": [{"text": "Refund it."}]}
    request = {"app_name": "shop", "user_id": "u", "session_id": "s", "new_message": message}
    world.crash_at(4)
    async with api_server(world, agents, *options) as (client, server):
        (await client.post("/apps/shop/users/u/sessions", json={"session_id": "s"})).raise_for_status()
        with pytest.raises(httpx.TransportError):
            await client.post("/run", json=request)
        assert (await server)[0] == -9
    assert await stored(agents, "u") == WHOLE[:-1]

    async with api_server(world, agents, *options) as (client, _):
        events = (await client.post("/run", json=request)).raise_for_status().json()
        session = (await client.get("/apps/shop/users/u/sessions/s")).json()
        assert [event["id"] for event in events] == [event["id"] for event in session["events"][1:]]
        assert (await stored(agents, "u"), world.ran, world.steps) == (WHOLE, ["lookup", "refund"], 5)

        again = await client.post("/run_sse", json={**request, "streaming": True})
        assert ("All done" in again.text, world.steps, world.provider.refused) == (True, 6, [])
    assert await stored(agents, "u") == [*WHOLE, "Refund it.", "All done"]


async def test_adk_run_finishes_the_message_that_it_was_killed_in(world, agents):
    command = (*ADK, "run", "--session_id", "s", str(agents / "shop"), "Refund it.")
    world.crash_at(3)
    status, output = await world.process(*command)
    assert (status, await stored(agents, "test_user")) == (-9, WHOLE[:4]), output
    status, output = await world.process(*command)
    assert (status, "All done" in output) == (0, True), output
    assert (await stored(agents, "test_user"), world.ran, world.steps) == (WHOLE, ["lookup", "refund"], 5)


def typing(world, agents, *lines):
    """An interactive `adk run` at which these lines are typed."""
    (typed := world.folder / "typed.txt").write_text("\n".join([*lines, "exit", ""]))
    command = (*ADK, "run", "--save_session", "--session_id", "saved", str(agents / "shop"))
    return world.process("sh", "-c", 'exec "$@" < "$0"', str(typed), *command)


async def test_interactive_adk_run_goes_on_when_the_unfinished_message_is_typed_again(world, agents):
    world.crash_at(3)
    assert (await typing(world, agents, "Refund it."))[0] == -9
    status, output = await typing(world, agents, "Refund it.", "Thanks.")
    assert (status, world.ran, world.steps) == (0, ["lookup", "refund"], 6), output
    saved = json.loads((agents / "shop" / "saved.session.json").read_text())
    assert await stored(agents, "test_user", saved["id"]) == [*WHOLE, "Thanks.", "All done"]
    assert len(saved["events"]) == len(WHOLE) + 2


async def test_adk_run_with_another_message_says_how_to_finish_the_unfinished_one(world, agents):
    world.crash_at(3)
    await typing(world, agents, "Refund it.")
    script, world.script = world.script, calling()
    _, output = await typing(world, agents, "Hello.")
    assert list(world.last.prompts) == ["Hello."]
    world.script, session_id = script, output.partition("adk run --session_id ")[2].split()[0]
    await world.process(*ADK, "run", "--session_id", session_id, str(agents / "shop"), "Refund it.")
    assert (await stored(agents, "test_user", session_id), world.ran) == (WHOLE, ["lookup", "refund"])


async def test_api_server_refuses_a_run_id(world, agents):
    (agents / "shop" / "agent.py").write_text(AGENT.replace("FlyteDurability()", "FlyteDurability(run_id='fixed')"))
    message = {"role": "user", "parts": [{"text": "Refund it."}]}
    async with api_server(world, agents) as (client, _):
        (await client.post("/apps/shop/users/u/sessions", json={"session_id": "s"})).raise_for_status()
        request = {"app_name": "shop", "user_id": "u", "session_id": "s", "new_message": message}
        assert ((await client.post("/run", json=request)).is_error, world.steps) == (True, 0)
        assert world.wait_until(lambda: "Remove run_id=" in (world.folder / "output.txt").read_text())
