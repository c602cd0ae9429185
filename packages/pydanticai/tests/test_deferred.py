"""The SDK's own pauses: `DeferredToolRequests`, and the runs that go on from `deferred_tool_results=`."""

import asyncio
import dataclasses
import threading

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDefinition,
    ToolDenied,
    ToolReturn,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import ExternalToolset

from flyteplugins.agents.core import Budget, BudgetExceededError, ConfigError, DriftError, Runs, RunSuspended
from flyteplugins.agents.core.testing import Call, Reply, _jobs, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, run_agent, run_agent_result, tool

MODEL = "openai:gpt-5"
OUTPUTS = [str, DeferredToolRequests]
ORDER = {"order": "1"}


@dataclasses.dataclass
class Ticket:
    number: int


async def pay_back(order: str) -> str:
    return await _ledger.act_async("pay_back", order=order)


async def ship(ctx: RunContext, order: str) -> str:
    if not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"reason": "heavy"})
    return await _ledger.act_async("ship", order=order)


async def enqueue(order: str) -> str:
    await _ledger.act_async("enqueue", order=order)
    raise CallDeferred(metadata={"ticket": Ticket(7)})


def shop(*capabilities, paying=None, **options):
    tools = [_ledger.lookup, paying or Tool(pay_back, requires_approval=True), ship, enqueue]
    toolsets = [ExternalToolset([ToolDefinition(name="paint")])]
    options.setdefault("output_type", OUTPUTS)
    return Agent(MODEL, name="shop", tools=tools, toolsets=toolsets, capabilities=capabilities, **options)


@pytest.fixture
def asks_for(world):
    """Has the model make these calls at once, then look something up, and then answer."""

    def set_script(*names):
        def script(conversation):
            if not conversation.results:
                return Reply(calls=[Call(name, ORDER) for name in names])
            if len(conversation.results) == len(names):
                return Reply(calls=[Call("lookup", {"order": "last"})])
            return Reply(text="Done.")

        world.script = script

    return set_script


def answers(requests):
    results = {"paint": ToolReturn("Painted.", content="It is red."), "enqueue": ModelRetry("The queue is full.")}
    calls = {call.tool_call_id: results[call.tool_name] for call in requests.calls}
    return requests.build_results(calls=calls, approve_all=True)


def going_on(paused, results=None):
    return {"message_history": paused.all_messages(), "deferred_tool_results": results or answers(paused.output)}


def described(requests):
    calls = [("call", one) for one in requests.calls] + [("approval", one) for one in requests.approvals]
    return [(kind, one.tool_name, requests.metadata.get(one.tool_call_id)) for kind, one in calls]


EVERY_KIND = ("lookup", "pay_back", "ship", "enqueue", "paint")


async def test_pause_and_continuation_are_like_the_bare_sdks_and_both_replay(world, asks_for):
    async def converse(*capabilities):
        paused = await shop(*capabilities).run("Go.")
        result = await shop(*capabilities).run(**going_on(paused))
        parts = [part for message in result.all_messages() for part in message.parts]
        return described(paused.output), result.output, [(one.part_kind, getattr(one, "outcome", "")) for one in parts]

    asks_for(*EVERY_KIND)
    bare, ran = await converse(), sorted(world.ran)
    assert ("call", "enqueue", {"ticket": Ticket(7)}) in bare[0]
    for _ in range(2):
        assert await converse(FlyteDurability(run_id="r", on_drift="raise")) == bare
        assert (sorted(world.ran), len(world.provider.answered)) == (sorted(ran * 2), 6)


@pytest.mark.parametrize("steps", [0, 1, pytest.param(2, marks=pytest.mark.exhaustive), 3])
async def test_killed_continuation_resumes_and_the_approved_tool_runs_once(world, asks_for, steps):
    async def converse():
        agent = shop(FlyteDurability())
        return (await agent.run(**going_on(await agent.run("Go.")))).output

    asks_for("pay_back", "paint")
    world.crash_at(1 + steps)
    assert await world.in_task(lambda: world.attempt(converse()), retries=1) == "Done."
    assert (world.ran, len(world.provider.answered)) == (["pay_back", "lookup"], 3)


async def test_continuation_keeps_an_id_of_its_own_and_can_be_forked(world, asks_for):
    asks_for("pay_back")
    paused = await shop(FlyteDurability(run_id="first")).run("Go.")
    await shop(FlyteDurability(run_id="second")).run(**going_on(paused))
    assert [(await Runs().get(run_id)).usage.requests for run_id in ("first", "second")] == [1, 2]
    fork = await Runs().fork("second", at=1)
    await shop(FlyteDurability(run_id=fork.id)).run(**going_on(paused))
    assert world.ran == ["pay_back", "lookup", "lookup"]


async def test_other_results_for_a_continuation_are_refused(world, asks_for):
    asks_for("pay_back")
    agent = shop(FlyteDurability(run_id="r"))
    paused = await agent.run("Go.")
    await world.crash(2, agent.run(**going_on(paused)))
    denial = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: False})
    with pytest.raises(DriftError, match="other deferred_tool_results="):
        await agent.run(**going_on(paused, denial))
    assert (world.ran, len(world.provider.answered)) == (["pay_back"], 1)


async def test_sync_tool_of_a_cancelled_continuation_is_recorded(world, asks_for):
    started, may_end, ran = threading.Event(), threading.Event(), []

    def pay_back(order: str) -> str:
        started.set()
        ran.append(may_end.wait(30))
        return "Refunded."

    asks_for("pay_back")
    agent = shop(FlyteDurability(run_id="r"), paying=Tool(pay_back, requires_approval=True))
    paused = await agent.run("Go.")
    attempt = asyncio.ensure_future(agent.run(**going_on(paused)))
    await asyncio.to_thread(started.wait)
    attempt.cancel()
    await asyncio.wait([attempt])
    may_end.set()
    assert ((await agent.run(**going_on(paused))).output, ran) == ("Done.", [True])


@pytest.mark.parametrize("order", ["1", "2"])
async def test_our_own_flag_pauses_too(world, asks_for, order):
    asks_for("pay_back")
    paying = tool(pay_back, requires_approval=lambda args: args["order"] == order)
    agent = shop(FlyteDurability(run_id="r"), paying=paying)
    result = await agent.run("Go.")
    if order == ORDER["order"]:
        assert (described(result.output), world.ran) == ([("approval", "pay_back", None)], [])
        result = await agent.run(**going_on(result))
    assert (result.output, world.ran) == ("Done.", ["pay_back", "lookup"])


async def test_run_stream_pauses_and_goes_on(world, asks_for):
    asks_for("pay_back")
    agent = shop(FlyteDurability(run_id="r"))
    for _ in range(2):
        async with agent.run_stream("Go.") as paused:
            requests = await paused.get_output()
        async with agent.run_stream(**going_on(paused, answers(requests))) as result:
            assert await result.get_output() == "Done."
    assert (world.ran, len(world.provider.answered)) == (["pay_back", "lookup"], 3)


@pytest.mark.parametrize("options", [{}, {"approval_callback": lambda *_: False}])
async def test_handler_is_asked_once_and_its_results_are_replayed(world, asks_for, options):
    asked = []

    def handle(ctx, requests):
        asked.extend(call.tool_name for call in (*requests.approvals, *requests.calls))
        return answers(requests)

    def attempt():
        return shop(HandleDeferredToolCalls(handle), FlyteDurability(run_id="r", on_drift="raise", **options)).run(
            "Go."
        )

    asks_for(*EVERY_KIND)
    await world.crash(6, attempt())
    assert (await attempt()).output == "Done."
    assert sorted(asked) == ["enqueue", "paint", "pay_back", "ship"]
    assert sorted(world.ran) == ["enqueue", "lookup", "lookup", "pay_back", "ship"]


async def test_what_a_handler_leaves_ends_the_run(world, asks_for):
    asked = []

    def handle(ctx, requests):
        asked.append(described(requests))
        return requests.build_results(approvals={requests.approvals[0].tool_call_id: ToolDenied("No.")})

    asks_for("pay_back", "paint")
    for _ in range(2):
        result = await shop(HandleDeferredToolCalls(handle), FlyteDurability(run_id="r")).run("Go.")
        assert (described(result.output), len(asked), world.ran) == ([("call", "paint", None)], 1, [])


async def test_run_that_began_at_the_gate_stays_there(world, asks_for):
    asks_for("pay_back")
    with pytest.raises(RunSuspended) as suspension:
        await shop(FlyteDurability(run_id="r", on_wait="suspend")).run("Go.")
    await Runs().approve(suspension.value.waits[0].id)
    assert ((await shop(FlyteDurability(run_id="r")).run("Go.")).output, world.ran) == ("Done.", ["pay_back", "lookup"])


async def test_call_that_ran_before_its_tool_needed_approval_is_replayed(world, asks_for):
    asks_for("pay_back")
    await world.crash(2, shop(FlyteDurability(run_id="r"), paying=pay_back).run("Go."))
    assert ((await shop(FlyteDurability(run_id="r")).run("Go.")).output, world.ran) == ("Done.", ["pay_back", "lookup"])


async def test_job_waits_at_the_gate_although_the_agent_could_pause(world, asks_for):
    async def body():
        return (await shop(FlyteDurability()).run("Go.")).output

    asks_for("pay_back")
    await _jobs.start(body)
    await Runs().approve((await _jobs.suspended()).id)
    assert (await _jobs.finished(), world.ran) == ("Done.", ["pay_back", "lookup"])


async def test_supplied_approval_does_not_bypass_the_approval_callback(world, asks_for):
    asks_for("pay_back")
    paused = await shop().run("Go.")
    await shop(FlyteDurability(run_id="r", approval_callback=lambda *_: False)).run(**going_on(paused))
    assert (world.ran, "was denied" in world.last.results[0].text) == (["lookup"], True)


async def test_run_agent_returns_external_calls_and_takes_their_results(world, asks_for):
    asks_for("pay_back", "paint")
    keywords = {"agent": shop(), "run_id": "r", "approval_callback": lambda *_: True}
    for _ in range(2):
        paused = await run_agent_result("Go.", **keywords)
        assert described(paused.output) == [("call", "paint", None)]
        assert await run_agent(None, **keywords, **going_on(paused.native)) == "Done."
    assert (world.ran, len(world.provider.answered)) == (["pay_back", "lookup"], 3)


async def test_external_tool_is_refused_with_a_memory(world):
    with pytest.raises(ConfigError, match=r"external tool `paint`.*message_history="):
        await run_agent("Go.", agent=shop(), memory_key="ann")
    assert world.provider.exchanges == []


@pytest.mark.exhaustive
async def test_deferral_in_code_mode_is_refused(world, turns):
    turns(Call("run_code", {"code": "await enqueue('1')"}))
    with pytest.raises(ConfigError, match="`enqueue` raised CallDeferred"):
        await run_agent("Go.", agent=shop(), run_id="r", code_mode=True)


@pytest.mark.parametrize("start", [run_agent_result, None])
async def test_drift_error_for_a_grown_history_names_it(world, turns, start):
    turns()
    agent = shop(FlyteDurability(run_id="r"))
    history = (await agent.run("Hello.")).all_messages()
    with pytest.raises(DriftError, match="If message_history= has grown"):
        await (
            start("Hello.", agent=agent, message_history=history)
            if start
            else agent.run("Hello.", message_history=history)
        )


@pytest.mark.parametrize("start", ["run", "run_stream"])
async def test_handler_decides_as_in_the_bare_sdk(world, asks_for, start):
    def handle(ctx, requests):
        return requests.build_results(approvals={call.tool_call_id: ToolDenied("No.") for call in requests.approvals})

    async def results(*capabilities):
        agent = shop(HandleDeferredToolCalls(handle), *capabilities, output_type=str)
        if start == "run":
            await agent.run("Go.")
        else:
            async with agent.run_stream("Go.") as stream:
                await stream.get_output()
        return [result.text for result in world.last.results[:2]]

    asks_for("pay_back", "ship")
    assert await results(FlyteDurability(run_id="r")) == await results() == ["No.", "No."]


async def test_what_a_handler_leaves_waits_at_the_gate_if_it_cannot_end_the_run(world, asks_for):
    def attempt():
        return shop(HandleDeferredToolCalls(lambda *_: None), FlyteDurability(run_id="r"), output_type=str).run("Go.")

    asks_for("ship")
    running = asyncio.ensure_future(attempt())
    (wait,) = await world.waiting(running)
    await Runs().approve(wait["id"])
    assert ((await running).output, (await attempt()).output, world.ran) == ("Done.", "Done.", ["ship", "lookup"])


@pytest.mark.parametrize("by", ["validator", "caller"])
async def test_approver_is_not_asked_again_about_a_call_that_has_finished(world, asks_for, by):
    def insist(ctx, **_):
        if not ctx.tool_call_approved:
            raise ApprovalRequired

    asks_for("pay_back")
    asked, paying = [], Tool(pay_back, args_validator=insist)
    keywords = going_on(await shop(paying=paying).run("Go.")) if by == "caller" else {"user_prompt": "Go."}
    durability = FlyteDurability(run_id="r", approval_callback=lambda *_: not asked.append(1))
    for _ in range(2):
        assert (await shop(durability, paying=paying).run(**keywords)).output == "Done."
    assert (asked, world.ran) == ([1], ["pay_back", "lookup"])


@pytest.mark.exhaustive
async def test_results_that_the_sdk_refused_can_be_corrected(world, asks_for):
    asks_for("pay_back")
    agent = shop(FlyteDurability(run_id="r"))
    paused = await agent.run("Go.")
    with pytest.raises(UserError, match="need to be provided for all deferred tool calls"):
        await agent.run(**going_on(paused, DeferredToolResults(approvals={"mistyped": True})))
    assert ((await agent.run(**going_on(paused))).output, world.ran) == ("Done.", ["pay_back", "lookup"])


@pytest.mark.exhaustive
async def test_pauses_are_told_apart_if_the_model_repeats_its_call_ids(world):
    def answer(messages, info):
        call = ToolCallPart("pay_back", {"order": str(len(messages))}, "call_0")
        return ModelResponse([call if len(messages) < 5 else TextPart("Done.")])

    agent, model = shop(FlyteDurability(run_id="r")), FunctionModel(answer)
    for _ in range(2):
        result = await agent.run("Go.", model=model)
        while isinstance(result.output, DeferredToolRequests):
            result = await agent.run(**going_on(result), model=model)
        assert (result.output, world.ran) == ("Done.", ["pay_back", "pay_back"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("scope", ["key", "job"])
async def test_budget_spans_the_pauses_of_a_conversation(world, scope):
    async def converse(**options):
        agent = shop(FlyteDurability(**options))
        result = await agent.run("Go.")
        for _ in range(2):
            result = await agent.run(**going_on(result))
        with pytest.raises(BudgetExceededError):
            await agent.run(**going_on(result))

    world.script = lambda _: Reply(calls=[Call("paint")])
    if scope == "key":
        await converse(run_id="r", budget=Budget(turns=3, key="r"))
    else:
        await _jobs.start(converse, budget=Budget(turns=3))
        await _jobs.finished()
    assert len(world.provider.answered) == 3
