"""The SDK's AG-UI and Vercel adapters, behind a Starlette app, with a client that sends a lost request again."""

import itertools
import json
import re

import httpx
import pytest
from ag_ui.core import StateSnapshotEvent
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.conversation_store import InMemoryConversationStore
from pydantic_ai.ui.ag_ui import AGUIAdapter, AGUIEventStream
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from starlette.applications import Starlette
from starlette.routing import Route

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._world import calling
from flyteplugins.agents.pydanticai import FlyteDurability, tool

PAINT = {"name": "paint", "description": "Paint the page.", "parameters": {"type": "object", "properties": {}}}


async def ship(order: str) -> str:
    return await _ledger.act_async("ship", order=order)


def shop(*, gate=None, **options):
    options.setdefault("output_type", [str, DeferredToolRequests])
    tools = [_ledger.lookup, gate or Tool(ship, requires_approval=True)]
    return Agent("openai:gpt-5", name="shop", tools=tools, capabilities=[FlyteDurability()], **options)


class Client:
    async def post(self, agent, body, **keywords):
        async def handle(request):
            return await self.adapter.dispatch_request(request, agent=agent, **self.options, **keywords)

        transport = httpx.ASGITransport(Starlette(routes=[Route("/", handle, methods=["POST"])]))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            lines = (await client.post("/", json=body)).text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]

    def text(self, events):
        return "".join(event["delta"] for event in events if event["type"] == self.text_event)


class AgUi(Client):
    adapter, text_event = AGUIAdapter, "TEXT_MESSAGE_CONTENT"

    @property
    def options(self):
        return {}

    def ask(self, thread="thread-1", **more):
        message = {"id": "m1", "role": "user", "content": "Go."}
        rest = {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
        return {"threadId": thread, "runId": "run-1", "messages": [message], **rest, **more}

    def with_call(self, body, events):
        start = next(event for event in events if event["type"] == "TOOL_CALL_START")
        args = "".join(event["delta"] for event in events if event["type"] == "TOOL_CALL_ARGS")
        call = {"id": start["toolCallId"], "function": {"name": start["toolCallName"], "arguments": args}}
        messages = [*body["messages"], {"id": "m2", "role": "assistant", "toolCalls": [{**call, "type": "function"}]}]
        return {**body, "runId": "run-2", "messages": messages}, call["id"]

    def decide(self, events, *, approved=True):
        (interrupt,) = events[-1]["outcome"]["interrupts"]
        resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": approved}}]
        return {**self.with_call(self.ask(), events)[0], "resume": resume}


class Vercel(Client):
    adapter, text_event = VercelAIAdapter, "text-delta"

    @property
    def options(self):
        return {"sdk_version": 6}

    def ask(self, thread="thread-1"):
        message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Go."}]}
        return {"trigger": "submit-message", "id": thread, "messages": [message]}

    def decide(self, events, *, approved=True):
        call, request = (
            next(e for e in events if e["type"] == kind) for kind in ("tool-input-available", "tool-approval-request")
        )
        part = {
            "type": f"tool-{call['toolName']}",
            "toolCallId": call["toolCallId"],
            "state": "approval-responded",
            "input": call["input"],
            "approval": {"id": request["approvalId"], "approved": approved},
        }
        body = self.ask()
        return {**body, "messages": [*body["messages"], {"id": "m2", "role": "assistant", "parts": [part]}]}


each_client = pytest.mark.parametrize("client", [AgUi(), Vercel()], ids=["ag-ui", "vercel"])


@each_client
async def test_request_that_is_sent_again_resumes_until_it_has_finished(world, client):
    world.script = calling("lookup", "lookup")
    await world.crash(3, client.post(shop(), client.ask()))
    first = client.text(await client.post(shop(), client.ask()))
    assert (first, world.steps) == (f"All done, reference {world.last.nonce}.", 5)
    assert (client.text(await client.post(shop(), client.ask())) != first, world.steps) == (True, 10)


@each_client
@pytest.mark.parametrize("gate", [None, pytest.param(tool(ship, requires_approval=True), marks=pytest.mark.exhaustive)])
async def test_approved_tool_runs_once_however_often_the_approval_is_sent(world, client, gate):
    world.script = calling("ship", "lookup")
    asked = await client.post(shop(gate=gate), client.ask())
    assert world.ran == []
    await world.crash(3, client.post(shop(gate=gate), client.decide(asked)))
    for _ in range(2):
        assert "All done" in client.text(await client.post(shop(gate=gate), client.decide(asked)))
    denied = await client.post(shop(gate=gate), client.decide(asked, approved=False))
    assert "other deferred_tool_results" in json.dumps(denied)
    assert (world.ran, len(world.provider.answered)) == (["ship", "lookup"], 3)


async def test_front_end_tool_is_left_to_the_client(world):
    client, script = AgUi(), calling("paint", "lookup")
    world.script = script
    body = client.ask(tools=[PAINT])
    body, call_id = client.with_call(body, await client.post(shop(output_type=str), body))
    body["messages"].append({"id": "m3", "role": "tool", "toolCallId": call_id, "content": "Painted."})
    await world.crash(3, client.post(shop(output_type=str), body))
    assert "All done" in client.text(await client.post(shop(output_type=str), body))
    assert (world.last.results[0].text, world.ran, len(world.provider.answered)) == ("Painted.", ["lookup"], 3)


async def test_client_cannot_make_itself_the_approver_of_our_tool_by_offering_one(world):
    client = AgUi()
    world.script = calling("ship")
    body = {**client.decide(await client.post(shop(), client.ask())), "tools": [PAINT]}
    agent = shop(gate=tool(ship, requires_approval=True), output_type=str)
    await client.post(agent, body, capabilities=[FlyteDurability(approval_timeout=0)])
    assert (world.ran, "was denied" in world.last.results[0].text) == ([], True)


@pytest.mark.parametrize("other", [{"thread": "thread-2"}, {"user_id": "bob"}, {"deps": {"customer": "bob"}}])
async def test_unfinished_request_is_not_given_to_another_caller(world, other):
    client, caller = Vercel(), {"thread": "thread-1", "user_id": "ann", "deps": {"customer": "ann"}}

    def post(thread, **keywords):
        return client.post(shop(), client.ask(thread), **keywords)

    world.script = calling("lookup")
    await world.crash(2, post(**caller))
    events = await post(**caller | other)
    assert ("another caller's" in json.dumps(events), world.steps) == ((True, 2) if "deps" in other else (False, 5))


async def test_server_may_name_the_run_itself(world):
    client = AgUi()
    world.script = lambda conversation: Reply(
        calls=[] if conversation.results else [Call("lookup", {"order": "1"})], text="Hi."
    )
    for _ in range(2):
        await client.post(shop(), client.ask(), capabilities=[FlyteDurability(run_id="ann-run-1", labels={"a": "b"})])
    assert ((await Runs().get("ann-run-1")).labels, world.steps) == ({"a": "b"}, 3)


async def test_conversation_store_gets_each_message_once(world):
    async def converse(client, *, crashes):
        keywords = {"conversation_store": (store := InMemoryConversationStore()), "conversation_scope": "ann"}
        agent = shop() if crashes else Agent("openai:gpt-5", tools=[_ledger.lookup])
        if crashes:
            await world.crash(world.steps + 2, client.post(agent, client.ask(), **keywords))
        await client.post(agent, client.ask(), **keywords)
        saved = await store.load("thread-1", scope="ann")
        return [part.part_kind for message in saved.messages for part in message.parts]

    world.script = calling("lookup")
    assert await converse(Vercel(), crashes=True) == await converse(Vercel(), crashes=False)
    assert world.ran == ["lookup", "lookup"]


@pytest.mark.parametrize("in_list", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
async def test_time_that_ag_ui_sets_in_a_tools_event_is_no_drift(world, turns, monkeypatch, in_list):
    def plan():
        _ledger.act("plan")
        event = StateSnapshotEvent(snapshot={"steps": ["pack"]})
        return [event] if in_list else event

    monkeypatch.setattr(AGUIEventStream, "_get_timestamp", staticmethod(itertools.count().__next__))
    turns("plan")
    client, agent = AgUi(), Agent("openai:gpt-5", tools=[plan])
    for _ in range(2):
        events = await client.post(agent, client.ask(), capabilities=[FlyteDurability(run_id="r", on_drift="raise")])
        snapshots = [event["snapshot"] for event in events if event["type"] == "STATE_SNAPSHOT"]
        assert (snapshots, events[-1]["type"]) == ([{"steps": ["pack"]}], "RUN_FINISHED")
    assert (world.ran, len(world.provider.answered)) == (["plan"], 2)


@pytest.mark.exhaustive
@each_client
async def test_suspended_request_tells_the_client_and_goes_on_when_sent_again(world, client):
    def post():
        return client.post(shop(), client.ask(), capabilities=[FlyteDurability(on_wait="suspend")])

    world.script = calling("ship")
    events = json.dumps(await post())
    await Runs().approve(re.search(r"is waiting for: approval (\w+)", events)[1])
    assert "All done" in client.text(await post())
    assert (world.ran, len(world.provider.answered)) == (["ship"], 2)
