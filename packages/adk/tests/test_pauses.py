"""Confirmations and requests for input: ADK's own pauses under the plug-in, and waits when the caller asks for them."""

import pydantic
import pytest
from fastapi.openapi.models import APIKey
from google.adk.agents import Context
from google.adk.apps import App, ResumabilityConfig
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.events import RequestInput
from google.adk.tools import FunctionTool, ToolContext
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.workflow import Workflow, node

from flyteplugins.agents.core import ConfigError, Runs, RunSuspended
from flyteplugins.agents.core.testing import Call, Reply, _jobs, _ledger


def calling(*names):
    def script(conversation):
        if left := names[len(conversation.results) :]:
            return Reply(calls=[Call(left[0], {"order": "7"})])
        return Reply(text=conversation.results[-1].text)

    return script


async def refund(order: str, tool_context: ToolContext):
    if tool_context.tool_confirmation is None:
        tool_context.request_confirmation(hint="Refund it?", payload={"amount": 10})
        return "Asked."
    if not tool_context.tool_confirmation.confirmed:
        return "Refused."
    return await _ledger.act_async("refund", **tool_context.tool_confirmation.payload)


def flagged(world):
    world.script = calling("lookup", "refund")
    tools = [FunctionTool(_ledger.lookup), FunctionTool(_ledger.refund.func, require_confirmation=True)]
    return lambda: world.driver.agent("desk", tools=tools)


def asking(world):
    world.script = calling("lookup", "refund")
    return lambda: world.driver.agent("desk", tools=[FunctionTool(_ledger.lookup), refund])


class Amount(pydantic.BaseModel):
    euros: int


class Review(pydantic.BaseModel):
    amount: Amount


def reviewed(world):
    async def draft():
        return await _ledger.act_async("draft")

    def review(node_input: str):
        return RequestInput(message="How much?", payload={"draft": node_input}, response_schema=Review)

    async def pay(node_input: Review):
        return await _ledger.act_async("pay", euros=node_input.amount.euros)

    async def notify():
        return await _ledger.act_async("notify")

    return lambda: Workflow(name="flow", edges=[("START", draft, review, pay, notify)])


def node_tool(world):
    @node(rerun_on_resume=True)
    async def discount(order: str, ctx: Context):
        """Works out a discount."""
        if "vip" not in ctx.resume_inputs:
            yield RequestInput(interrupt_id="vip", message="A discount?")
            return
        yield await _ledger.act_async("discount", answer=ctx.resume_inputs["vip"])

    world.script, resumable = calling("discount"), ResumabilityConfig(is_resumable=True)
    return lambda: App(
        name="shop", root_agent=world.driver.agent("desk", tools=[discount]), resumability_config=resumable
    )


PAUSES = {
    flagged: ({"confirmed": True}, ["lookup", "refund"]),
    asking: ({"confirmed": True, "payload": {"amount": 5}}, ["lookup", "refund"]),
    reviewed: ({"amount": {"euros": 5}}, ["draft", "pay", "notify"]),
    node_tool: ({"result": "yes"}, ["discount"]),
}


@pytest.mark.parametrize("crashes", ["last", pytest.param("all", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("setup", PAUSES)
async def test_plugin_pauses_as_adk_does(like_bare, setup, crashes):
    answer, ran = PAUSES[setup]
    last = [4 if setup in (flagged, asking) else 2]
    bare, _ = await like_bare(setup, ["Go.", answer], crashes=last if crashes == "last" else None)
    assert bare.ran == ran


@pytest.mark.parametrize("approved", [True, False])
async def test_confirmation_that_a_tool_asks_for_goes_to_the_approver(world, chat, approved):
    asked = []
    talk = chat(asking(world), approval_callback=lambda tool, args: asked.append((tool.name, args)) or approved)
    events = await talk.send()
    assert asked == [("refund", {"order": "7", "payload": {"amount": 10}})]
    assert events[-1].content.parts[-1].text == ("refund #1 done: 10" if approved else "Refused.")
    assert not any(event.long_running_tool_ids for event in events)


async def test_request_for_input_is_a_question_with_its_schema(world, chat):
    talk = chat(reviewed(world), on_wait="suspend")
    for _ in range(2):
        with pytest.raises(RunSuspended):
            await talk.send()
    (wait,) = await Runs().waits()
    assert (wait.kind, wait.prompt) == ("question", 'How much?\n{"draft":"draft #1 done: "}')
    with pytest.raises(Exception, match="euros"):
        await Runs().answer(wait.id, {"amount": {}})
    await Runs().answer(wait.id, {"amount": {"euros": 5}})
    await world.crash(2, talk.send())
    await talk.send()
    assert (world.ran, world.executions[1].args) == (["draft", "pay", "notify"], {"euros": 5})
    assert [event.author for event in (await talk.session()).events].count("user") == 2


@pytest.mark.parametrize(
    "setup", [asking, *(pytest.param(s, marks=pytest.mark.exhaustive) for s in (reviewed, node_tool))]
)
async def test_job_is_suspended_at_a_request_and_run_agent_waits_too(world, setup):
    build, (answer, ran) = setup(world), PAUSES[setup]

    async def body():
        return (await world.run_with({"agent": build()})).output

    await _jobs.start(body)
    wait = await _jobs.suspended()
    await Runs().answer(wait.id, answer)
    assert (" done: " in await _jobs.finished(), world.ran) == (True, ran)
    if setup is asking:
        assert world.executions[-1].args == {"amount": 5}


async def test_node_that_needs_confirmation_waits_for_approval(world):
    async def pay(amount: int):
        return await _ledger.act_async("pay", amount=amount)

    agent = Workflow(name="flow", edges=[("START", node(pay, rerun_on_resume=True, require_confirmation=True))])
    keywords = {"agent": agent, "state_delta": {"amount": 5}, "run_id": "r", "on_wait": "suspend"}
    with pytest.raises(RunSuspended) as suspended:
        await world.run_with(keywords)
    (wait,) = suspended.value.waits
    assert (wait.kind, wait.tool, wait.args, world.ran) == ("approval", "pay", {"amount": 5}, [])
    await Runs().approve(wait.id)
    assert [(await world.run_with(keywords)).output for _ in range(2)] == ["pay #1 done: 5"] * 2


async def test_sign_in_pauses_under_the_plugin_and_its_secret_is_not_stored(world, chat):
    scheme = APIKey(**{"in": "header", "name": "key"})
    config = AuthConfig(auth_scheme=scheme, raw_auth_credential=AuthCredential(auth_type="apiKey", api_key="hush-1"))

    async def lookup(order: str, tool_context: ToolContext):
        if (credential := tool_context.get_auth_response(config)) is None:
            tool_context.request_credential(config)
            return "Sign in."
        return await _ledger.act_async("lookup", signed_in=credential.api_key == "hush-2")

    world.script = calling("lookup")
    talk = chat(lambda: world.driver.agent("desk", tools=[lookup]))
    events = await talk.send()
    given = config.model_copy(
        update={"exchanged_auth_credential": AuthCredential(auth_type="apiKey", api_key="hush-2")}
    )
    await world.crash(2, talk.answer(events, given.model_dump(mode="json", by_alias=True)))
    await talk.answer(events, given.model_dump(mode="json", by_alias=True))
    assert ([one.args for one in world.executions], b"hush" in world.stored()) == ([{"signed_in": True}], False)
    with pytest.raises(ConfigError, match=r"sign-in that `lookup`.*FlyteDurability"):
        await world.run_with({"agent": talk.build(), "run_id": "r"})


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")
@pytest.mark.parametrize("source", [None, "config", "state", "callback"])
async def test_run_agent_refuses_a_declared_sign_in_before_the_first_model_call_unless_it_is_supplied(world, source):
    key = AuthCredential(auth_type="apiKey", api_key="hush")
    scheme = APIKey(**{"in": "header", "name": "key"})
    config = AuthConfig(auth_scheme=scheme, raw_auth_credential=key if source == "config" else None, credential_key="k")

    async def lookup(order: str, credential: AuthCredential):
        return await _ledger.act_async("lookup", signed_in=credential.api_key == "hush")

    def supply(callback_context):
        callback_context.state["temp:k"] = key

    world.script, tools = calling("lookup"), [AuthenticatedFunctionTool(func=lookup, auth_config=config)]
    agent = world.driver.agent("desk", tools=tools, before_agent_callback=supply if source == "callback" else None)
    keywords = {"agent": agent, "run_id": "r", "state_delta": {"temp:k": key} if source == "state" else None}
    if source:
        await world.run_with(keywords)
        assert [one.args for one in world.executions] == [{"signed_in": True}]
    else:
        with pytest.raises(ConfigError, match=r"sign-in that `lookup` needs.*FlyteDurability"):
            await world.run_with(keywords)
        assert world.provider.exchanges == []
