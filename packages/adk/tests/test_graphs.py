"""Workflow graphs, agents with a `mode`, and custom agents: each does after a crash what it does in the bare SDK."""

import asyncio
import datetime
import threading

import pydantic
import pytest
from google.adk.agents import BaseAgent, Context, LoopAgent, SequentialAgent
from google.adk.events import Event, EventActions
from google.adk.tools import FunctionTool
from google.adk.workflow import JoinNode, RetryConfig, Workflow, node
from google.genai import types

from flyteplugins.agents.adk import tool
from flyteplugins.agents.core import DriftError, OutcomeUnknownError, UnstorableResultError
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")


class Order(pydantic.BaseModel):
    number: int
    due: datetime.date


def echo(conversation):
    return Reply(text=f"Seen: {conversation.prompts[-1]}")


def acting(name):
    async def run(node_input: object):
        await _ledger.act_async(name, given=str(node_input)[:40] if isinstance(node_input, str) else "")
        return name

    return node(run, name=name)


def flow(*edges):
    return Workflow(name="flow", edges=list(edges))


def routed(world):
    async def read(ctx: Context) -> Order:
        ctx.state["temp:channel"], ctx.state["read"] = "mail", True
        await _ledger.act_async("read")
        return Order(number=7, due=datetime.date(2030, 1, 2))

    async def decide(node_input: Order, ctx: Context):
        await _ledger.act_async("decide", due=node_input.due.isoformat(), channel=ctx.state["temp:channel"])
        yield Event(message="Deciding.")
        yield Event(output={"order": str(node_input.number)}, route="refund")

    world.script, refund = echo, FunctionTool(_ledger.refund.func)
    writer = world.driver.agent("writer", instruction="Read: {read}")
    return lambda: flow(("START", read, decide), (decide, {"refund": refund, "no": acting("no")}), (refund, writer))


def dynamic(world):
    world.script, writer = echo, world.driver.agent("writer")

    @node(rerun_on_resume=True)
    async def each(ctx: Context):
        yield Event(message="Starting.")
        texts = [await ctx.run_node(writer, topic) for topic in ("cats", "dogs")]
        ctx.state["count"] = len(texts)
        yield await ctx.run_node(acting("store"), " ".join(texts))

    return lambda: flow(("START", each, acting("after")))


def looping(world):
    async def count(ctx: Context):
        ctx.state["rounds"] = ctx.state.get("rounds", 0) + 1
        await _ledger.act_async("count", rounds=ctx.state["rounds"])
        return Event(output="counted", route="again" if ctx.state["rounds"] < 2 else "done")

    world.script, writer = echo, world.driver.agent("writer", instruction="Round {rounds?}")
    return lambda: flow(("START", writer, count), (count, {"again": writer, "done": acting("end")}))


def delegating(world):
    def script(conversation):
        if "finish_task" in conversation.tools:
            if not conversation.results:
                return Reply(calls=[Call("refund", {"order": "7"})])
            return Reply(calls=[Call("finish_task", {"result": "Refunded."})])
        if "clerk" not in conversation.tools:
            return echo(conversation)
        left = [Call(name, {"request": "Order 7."}) for name in ("checker", "clerk")][len(conversation.results) :]
        return Reply(calls=left[:1]) if left else Reply(text="Done.")

    world.script, make = script, world.driver.agent
    refund = FunctionTool(_ledger.refund.func)
    return lambda: make(
        "desk", sub_agents=[make("checker", mode="single_turn"), make("clerk", mode="task", tools=[refund])]
    )


def node_tools(world):
    async def track(order: str):
        """Tracks an order."""
        yield Event(message="Looking.", state={"tracked": order})
        yield await _ledger.act_async("track", order=order)

    async def price(node_input: Order):
        return await _ledger.act_async("price", number=node_input.number)

    def script(conversation):
        calls = [Call("track", {"order": "7"}), Call("quote", {"number": 7, "due": "2030-01-02"})]
        return Reply(calls=left[:1]) if (left := calls[len(conversation.results) :]) else Reply(text="Done.")

    world.script, quote = script, Workflow(name="quote", input_schema=Order, edges=[("START", price)])
    return lambda: world.driver.agent("desk", instruction="Tracked: {tracked?}", tools=[track, quote])


class Checker(BaseAgent):
    rounds: int = 0

    async def _run_async_impl(self, ctx):
        self.rounds += 1
        ctx.session.state["verdict"] = await _ledger.act_async("check", rounds=self.rounds)
        actions = EventActions(escalate=self.rounds == 2, state_delta={"rounds": self.rounds})
        yield Event(author=self.name, invocation_id=ctx.invocation_id, actions=actions)


class Story(BaseAgent):
    drafts: BaseAgent

    async def _run_async_impl(self, ctx):
        async for event in self.drafts.run_async(ctx):
            yield event


def custom(world):
    def build():
        writer = world.driver.agent("writer", instruction="Verdict: {verdict?}")
        loop = LoopAgent(name="loop", sub_agents=[writer, Checker(name="checker")], max_iterations=4)
        editor = world.driver.agent("editor", instruction="Last verdict: {verdict}")
        return SequentialAgent(name="line", sub_agents=[Story(name="story", drafts=loop, sub_agents=[loop]), editor])

    world.script = lambda conversation: Reply(text=conversation.instructions[:30])
    return build


RAN = {
    routed: ["read", "decide", "refund"],
    dynamic: ["store", "after"],
    looping: ["count", "count", "end"],
    delegating: ["refund"],
    node_tools: ["track", "price"],
    custom: ["check", "check"],
}


@pytest.mark.parametrize("setup", RAN)
async def test_crash_before_the_last_step(like_bare, setup):
    steps = {routed: 4, dynamic: 4, looping: 5, delegating: 7, node_tools: 5, custom: 5}[setup]
    bare, _ = await like_bare(setup, crashes=[steps - 1])
    assert (bare.ran, bare.steps) == (RAN[setup], steps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("setup", RAN)
async def test_crash_at_every_step(like_bare, setup):
    await like_bare(setup)


@pytest.mark.parametrize("setup", [routed, *(pytest.param(one, marks=pytest.mark.exhaustive) for one in list(RAN)[1:])])
async def test_run_agent_replays_a_finished_run(world, setup):
    build = setup(world)
    results = [await world.run_with({"agent": build(), "run_id": "r", "on_drift": "raise"}) for _ in range(2)]
    first, replayed = ((one.output, one.native.state, len(one.native.events)) for one in results)
    assert (first, world.ran, len(world.provider.exchanges)) == (replayed, RAN[setup], results[0].usage.requests)
    if setup is routed:
        assert first[0] == "Seen: refund #1 done: 7"


async def test_node_that_two_others_trigger_gets_each_input_once(world, chat):
    def build():
        slow_may_end = asyncio.Event()

        async def slow():
            await slow_may_end.wait()
            return "slow"

        async def ship(node_input: str):
            await _ledger.act_async("ship", order=node_input)
            slow_may_end.set()

        return flow(("START", (slow, node(lambda: "fast", name="fast")), ship))

    talk = chat(build, on_drift="raise")
    await world.crash(1, talk.send())
    await talk.send()
    assert [execution.args["order"] for execution in world.executions] == ["fast", "slow"]


async def test_fan_out_and_join(like_bare):
    def setup(world):
        world.script, writer = echo, world.driver.agent("writer")

        def build():
            async def total(node_input: dict):
                return await _ledger.act_async("total", parts=sorted(map(str, node_input.values())))

            workers = node(writer, parallel_worker=True)
            topics, join = node(lambda: ["cats", "dogs"], name="topics"), JoinNode(name="join")
            return flow(("START", topics, workers, join), ("START", acting("side"), join), (join, total))

        return build

    bare, _ = await like_bare(setup, ordered=False, crashes=[3])
    assert bare.ran == ["side", "total"]


async def test_node_that_succeeded_on_a_retry_is_not_tried_again(like_bare):
    def setup(world):
        @node(retry_config=RetryConfig(max_attempts=2, initial_delay=0, jitter=0))
        async def flaky(ctx: Context):
            await _ledger.act_async("flaky")
            if ctx.attempt_count == 1:
                raise ConnectionError("Try again.")
            return "sunny"

        return lambda: flow(("START", flaky, acting("report")))

    assert (await like_bare(setup, crashes=[2]))[0].ran == ["flaky", "flaky", "report"]


async def test_node_that_raised_runs_again_and_those_before_it_do_not(world, chat):
    errors = [KeyError("stock")]

    def reserve():
        if errors:
            raise errors.pop()
        return "reserved"

    talk = chat(lambda: flow(("START", acting("charge"), reserve)))
    with pytest.raises(KeyError, match="stock"):
        await talk.send()
    assert ((await talk.send())[-1].output, world.ran) == ("reserved", ["charge"])


async def test_caller_that_stops_at_a_nodes_event_does_not_repeat_the_node(world, chat):
    talk = chat(lambda: flow(("START", acting("charge"), acting("ship"))))
    async for _ in talk.stream():
        break
    await talk.send()
    assert world.ran == ["charge", "ship"]


async def test_tool_node_that_is_not_retry_safe_is_not_repeated(world, chat):
    order = node(lambda: {"order": "7"}, name="order")
    talk = chat(lambda: flow(("START", order, tool(_ledger.refund, retry_safe=False))))
    world.crash_after("refund")
    await world.crash(None, talk.send())
    with pytest.raises(OutcomeUnknownError):
        await talk.send()
    assert world.ran == ["refund"]


async def test_another_input_to_a_finished_node_is_drift(world):
    async def run(text, on_drift):
        @node(rerun_on_resume=True)
        async def parent(ctx: Context):
            await ctx.run_node(acting("charge"), text)
            raise TimeoutError

        with pytest.raises(DriftError if on_drift == "raise" else TimeoutError):
            await world.run_with({"agent": flow(("START", parent)), "run_id": "r", "on_drift": on_drift})
        return [execution.args["given"] for execution in world.executions]

    assert [await run("ten", "continue"), await run("six", "raise"), await run("six", "continue")] == [["ten"]] * 3
    assert [await run("six", "rerun"), await run("six", "rerun")] == [["ten", "six"]] * 2


@pytest.mark.parametrize("rerun_on_resume", [False, True])
async def test_output_that_cannot_be_stored_is_never_replaced(world, chat, caplog, rerun_on_resume):
    @node(rerun_on_resume=rerun_on_resume)
    async def connect(ctx: Context):
        ctx.session.state["temp:lock"] = threading.Lock()
        return await _ledger.act_async("connect")

    talk = chat(lambda: flow(("START", connect, acting("use"))))
    await world.crash(1, talk.send())
    assert "The node 'connect' made the state key 'temp:lock'" in caplog.text
    if rerun_on_resume:
        await talk.send()
        assert world.ran == ["connect", "connect", "use"]
    else:
        with pytest.raises(UnstorableResultError, match="rerun_on_resume=True"):
            await talk.send()


async def test_artifact_of_a_finished_node_is_saved_again_only_if_it_is_lost(world, chat):
    async def scan(ctx: Context):
        return await ctx.save_artifact("scan.txt", types.Part(text=await _ledger.act_async("scan")))

    talk = chat(lambda: flow(("START", scan, acting("file"), acting("end"))))
    await world.crash(1, talk.send())
    talk.artifacts = type(talk.artifacts)()
    await world.crash(2, talk.send())
    await talk.send()
    assert await talk.artifacts.list_versions(app_name="shop", **talk.where, filename="scan.txt") == [0]
    assert world.ran == ["scan", "file", "end"]


async def test_providers_error_in_a_single_turn_agent_fails_the_attempt(world, chat):
    talk = chat(delegating(world))
    script, failures = world.script, [Failure(503)]
    world.script = lambda c: failures.pop() if failures and "clerk" not in c.tools else script(c)
    with pytest.raises(Exception, match="503"):
        await talk.send()
    await talk.send()
    assert world.last.results[0].text == "Seen: Order 7."


async def test_custom_agents_own_changes_reach_the_users_object(world, chat):
    checker = Checker(name="checker")
    await chat(lambda: checker).send()
    assert (checker.rounds, "_run_async_impl" in vars(checker)) == (1, False)
