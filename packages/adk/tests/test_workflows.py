"""Sequential, parallel and loop agents."""

import asyncio

import pydantic
import pytest
from google.adk.agents import BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event, EventActions
from google.adk.tools import ToolContext, exit_loop

from flyteplugins.agents.core.testing import Call, Reply, _ledger

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")


def role(conversation):
    return conversation.instructions.split("Role: ")[1].split()[0]


def by_role(**tools):
    """Each agent calls its tool, if it has one, and then answers."""

    def script(conversation):
        name = role(conversation)
        if name in tools and not conversation.results:
            return Reply(calls=[Call(tools[name], {} if tools[name] == "exit_loop" else {"order": name})])
        return Reply(text=f"{name} is done")

    return script


def agent(world, name, *tools, instruction="", **options):
    return world.driver.agent(name, instruction=f"Role: {name} {instruction}", tools=list(tools), **options)


async def test_sequential_agent_crash_at_every_step(crash_everywhere):
    def keywords(world):
        world.script = by_role(finder="lookup", payer="refund")
        finder = agent(world, "finder", _ledger.lookup, output_key="found")
        payer = agent(world, "payer", _ledger.refund, instruction="({found})")  # A bare task.
        return {"agent": SequentialAgent(name="line", sub_agents=[finder, payer])}

    world, result = await crash_everywhere(keywords)
    assert (world.ran, world.steps, result.output) == (["lookup", "refund"], 6, "payer is done")
    assert "(finder is done)" in world.last.instructions


async def test_loop_agent_crash_at_every_step(crash_everywhere):
    async def review(tool_context: ToolContext):
        await _ledger.act_async("review")
        tool_context.state["rounds"] = tool_context.state.get("rounds", 0) + 1
        tool_context.actions.escalate = tool_context.state["rounds"] == 2
        tool_context.actions.skip_summarization = True
        return "read"

    def keywords(world):
        world.script = lambda c: Reply(calls=[Call("review")]) if role(c) == "critic" else Reply(text=c.nonce)
        steps = [agent(world, "writer"), agent(world, "critic", review)]
        return {"agent": LoopAgent(name="loop", sub_agents=steps, max_iterations=5)}

    world, result = await crash_everywhere(keywords)
    assert (world.ran, world.steps, result.native.state) == (["review"] * 2, 6, {"rounds": 2})
    assert result.output == world.provider.answered[2].reply.text


def fan_out(world, first, tools=(_ledger.lookup, _ledger.reserve), **options):
    """Two branches and an agent after them. The branch `first` ends before the other starts."""
    world.script, ended = by_role(left=tools[0].__name__, right=tools[1].__name__), asyncio.Event()

    async def wait(callback_context):
        if callback_context.agent_name != first:
            await ended.wait()

    options |= {"before_agent_callback": wait, "after_agent_callback": lambda callback_context: ended.set()}
    branches = [agent(world, name, tool, **options) for name, tool in zip(("left", "right"), tools, strict=True)]
    both = ParallelAgent(name="both", sub_agents=branches)
    return {"agent": SequentialAgent(name="line", sub_agents=[both, agent(world, "summary", instruction="{last?}")])}


async def test_parallel_agent_crash_at_every_step(crash_everywhere):
    world, result = await crash_everywhere(lambda world: fan_out(world, "right", output_key="last"))
    assert (world.ran, world.steps, result.output) == (["reserve", "lookup"], 7, "summary is done")


async def test_order_of_branches_does_not_change_the_next_request(worlds):
    requests = []
    for live, replayed in (("left", "right"), ("right", "left")):
        with worlds() as world:
            await world.crash(6, world.run_with({**fan_out(world, live, output_key="last"), "run_id": "r"}))
            await world.run_with({**fan_out(world, replayed, output_key="last"), "run_id": "r", "on_drift": "raise"})
            assert world.steps == 7
            requests += [exchange.body for exchange in world.provider.exchanges[-2:]]
    assert all(request == requests[0] for request in requests)
    assert "Role: summary right is done" in world.last.instructions


async def test_branches_that_build_on_one_key_lose_nothing(world):
    async def add(order: str, tool_context: ToolContext):
        tool_context.state["last"] = [*tool_context.state.get("last", []), order]
        return await _ledger.act_async("add")

    for first in ("right", "left"):
        result = await world.run_with({**fan_out(world, first, (add, add)), "run_id": "r", "on_drift": "raise"})
        assert result.native.state == {"last": ["right", "left"]}
    assert world.steps == 7


async def test_branches_really_run_side_by_side(world):
    barrier = asyncio.Barrier(2)

    async def meet(order: str):
        await barrier.wait()
        return await _ledger.act_async("meet", order=order)

    world.script = by_role(left="meet", right="meet")
    both = ParallelAgent(name="both", sub_agents=[agent(world, name, meet) for name in ("left", "right")])
    for _ in range(2):
        assert (await world.run_with({"agent": both, "run_id": "r"})).output == "right is done"
    assert (world.ran, len(world.provider.answered)) == (["meet"] * 2, 4)


async def test_branch_that_escalates_leaves_the_same_history_on_replay(world):
    def keywords(first):
        return {**fan_out(world, first, (_ledger.lookup, exit_loop)), "run_id": "r", "on_drift": "raise"}

    await world.crash(4, world.run_with(keywords("left")))
    await world.run_with(keywords("right"))  # This time, the escalation cancels a branch that had finished.
    interrupted, resumed = world.provider.exchanges[-2:]
    assert "left is done" in str(resumed.body)
    assert (resumed.body, world.steps) == (interrupted.body, 5)


class Race:
    """Callbacks with which one branch fails the first attempt, after another branch has done its work."""

    def __init__(self):
        self.has_worked, self.has_failed = asyncio.Event(), asyncio.Event()

    async def fail_once_the_other_has_worked(self, **_):
        if not self.has_failed.is_set():
            await self.has_worked.wait()
            self.has_failed.set()
            raise ConnectionError

    async def never_end(self, **_):
        self.has_worked.set()
        await asyncio.Event().wait()


async def be_slow(**_):
    await asyncio.sleep(0.05)


@pytest.mark.parametrize("by", ["tool", "callback", "custom agent"])
async def test_escalation_after_a_crash_keeps_what_another_branch_had_done(world, by):
    race = Race()

    def escalate(callback_context):
        callback_context.actions.escalate = callback_context.state["judged"] = True

    class Judge(BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(author=self.name, branch=ctx.branch, actions=EventActions(escalate=True))

    def keywords():
        hooks = {"before_agent_callback": race.fail_once_the_other_has_worked}
        judge = {
            "tool": agent(world, "judge", exit_loop, **hooks),
            "callback": agent(world, "judge", before_agent_callback=[*hooks.values(), escalate]),
            "custom agent": Judge(name="judge", **hooks),
        }[by]
        left = agent(world, "left", _ledger.lookup, before_model_callback=be_slow)
        more = agent(world, "more", before_agent_callback=race.never_end)
        work = SequentialAgent(name="work", sub_agents=[left, more])
        both = ParallelAgent(name="both", sub_agents=[work, judge])
        return {"agent": SequentialAgent(name="line", sub_agents=[both, agent(world, "sum")]), "run_id": "r"}

    world.script = by_role(left="lookup", judge="exit_loop")
    with pytest.raises(ConnectionError):
        await world.run_with(keywords())
    await world.run_with(keywords())
    assert ("left is done" in str(world.provider.exchanges[-1].body), world.ran) == (True, ["lookup"])


@pytest.mark.parametrize("cause", ["a callback's event", "an inner escalation"])
async def test_escalation_does_not_wait_for_events_that_will_not_come_again(world, caplog, cause):
    race = Race()

    def note_first_attempt(callback_context):
        if not race.has_failed.is_set():
            callback_context.state["is_first"] = True

    def with_fewer_events():
        hooks = {"before_agent_callback": note_first_attempt, "after_agent_callback": lambda **_: race.has_worked.set()}
        return agent(world, "left", _ledger.lookup, **hooks)

    def with_an_inner_escalation():
        ended = asyncio.Event()

        async def wait_at_first(**_):
            if not race.has_failed.is_set():
                await ended.wait()

        hooks = {"before_model_callback": be_slow, "after_agent_callback": lambda **_: ended.set()}
        pair = [agent(world, "left", _ledger.lookup, **hooks), agent(world, "judge", exit_loop)]
        pair[1].before_agent_callback = wait_at_first
        more = agent(world, "more", before_agent_callback=race.never_end)
        return SequentialAgent(name="work", sub_agents=[ParallelAgent(name="inner", sub_agents=pair), more])

    def keywords():
        work = with_fewer_events() if cause == "a callback's event" else with_an_inner_escalation()
        boss = agent(world, "boss", exit_loop, before_agent_callback=race.fail_once_the_other_has_worked)
        both = ParallelAgent(name="both", sub_agents=[work, boss])
        return {"agent": SequentialAgent(name="line", sub_agents=[both, agent(world, "sum")]), "run_id": "r"}

    world.script = by_role(left="lookup", judge="exit_loop", boss="exit_loop")
    with pytest.raises(ConnectionError):
        await world.run_with(keywords())
    await world.run_with(keywords())
    assert ("left is done" in str(world.provider.exchanges[-1].body), world.ran) == (True, ["lookup"])
    assert "escalates before" not in caplog.text


async def test_retry_asks_again_only_the_parallel_agent_whose_answer_was_invalid(world):
    class Plan(pydantic.BaseModel):
        steps: int

    plans, sibling_answered = iter(["Sure, two steps.", '{"steps": 2}']), asyncio.Event()

    async def after_planner(callback_context, llm_response):
        await sibling_answered.wait()

    async def before_sibling(callback_context, llm_request):
        await asyncio.to_thread(world.wait_until, lambda: world.recorded("turn"))

    def keywords():
        planner = agent(world, "planner", output_schema=Plan, output_key="plan", after_model_callback=after_planner)
        sibling = agent(
            world,
            "sibling",
            before_model_callback=before_sibling,
            after_model_callback=lambda **_: sibling_answered.set(),
        )
        return {"agent": ParallelAgent(name="both", sub_agents=[planner, sibling]), "run_id": "r"}

    world.script = lambda conversation: Reply(text=next(plans) if role(conversation) == "planner" else "Sunny.")
    with pytest.raises(Exception, match=r"Plan|TaskGroup"):
        await world.run_with(keywords())
    assert (await world.run_with(keywords())).native.state["plan"] == {"steps": 2}
    assert [role(exchange.conversation) for exchange in world.provider.answered] == ["planner", "sibling", "planner"]
