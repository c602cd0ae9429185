"""`FlyteDurability` on the SDK's own ways to run an agent."""

import asyncio
import datetime
import runpy
import threading
import uuid

import pytest
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, RunContext
from pydantic_ai.capabilities import AbstractCapability, Capability, durable_operation
from pydantic_ai.models import Model, infer_model

from flyteplugins.agents.core import ConfigError, DriftError, Runs
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, _sdk, run_agent, run_agent_result, tool

MODEL = "openai:gpt-5"
ALL_FOUR = ["lookup", "reserve", "refund", "notify"]


def support(*capabilities):
    return Agent(MODEL, tools=[tool(item) for item in _ledger.TOOLS], capabilities=capabilities)


async def by_run(agent, **keywords):
    return (await agent.run("Refund it.", **keywords)).output


async def by_run_stream(agent, **keywords):
    async with agent.run_stream("Refund it.", **keywords) as stream:
        return "".join([text async for text in stream.stream_text(delta=True)])


async def by_iter(agent, **keywords):
    async with agent.iter("Refund it.", **keywords) as run:
        async for _ in run:
            pass
    return run.result.output


@pytest.mark.parametrize("start", [by_run, by_run_stream, by_iter])
@pytest.mark.parametrize("where", ["agent", "run"])
async def test_crashed_run_goes_on_where_it_stopped(world, start, where):
    def attempt():
        durability = FlyteDurability(run_id="order-42", on_drift="raise")
        return start(support(durability)) if where == "agent" else start(support(), capabilities=[durability])

    await world.crash(5, attempt())
    output = await attempt()
    assert output == await attempt() == f"All done, reference {world.last.nonce}."
    assert (world.ran, len(world.provider.answered), world.provider.refused) == (ALL_FOUR, 5, [])


def test_run_sync_resumes_after_a_provider_error(world):
    script, outages = world.script, [Failure(400)]
    world.script = lambda c: outages.pop() if outages and len(c.results) == 2 else script(c)
    agent = support(FlyteDurability(run_id="order-42"))
    with pytest.raises(Exception, match="scripted failure"):
        agent.run_sync("Refund it.")
    assert agent.run_sync("Refund it.").usage.requests == 5
    assert (world.ran, len(world.provider.answered)) == (ALL_FOUR, 5)


async def test_task_retry_resumes_without_a_run_id(world):
    agent = support(FlyteDurability())
    world.crash_at(5)
    await world.in_task(lambda: world.attempt(by_run(agent)), retries=1)
    assert (world.ran, len(world.provider.answered)) == (ALL_FOUR, 5)
    assert "turn-1/call-1 · replayed" in world.report.read_text()


@pytest.mark.parametrize("where", ["agent", "run"])
async def test_run_agent_records_once_and_takes_the_capabilitys_options(world, where):
    durability = FlyteDurability(run_id="order-42")
    keywords = (
        {"agent": support(durability)} if where == "agent" else {"agent": support(), "capabilities": [durability]}
    )
    result = await run_agent_result("Refund it.", **keywords)
    assert (result.run_id, result.usage.requests) == ("order-42", 5)
    assert [world.recorded(kind) for kind in ("attempt", "turn", "outcome")] == [1, 5, 4]
    assert await by_run(keywords.pop("agent"), **keywords) == result.output
    assert len(world.provider.answered) == 5


async def test_run_agents_keywords_win_over_the_capabilitys(world, turns):
    turns()
    agent = support(FlyteDurability(run_id="own"))
    assert (await run_agent_result("Hello.", agent=agent, run_id="given")).run_id == "given"
    await run_agent("Hello.", agent=agent, durable=False)
    assert (world.recorded("turn"), len(world.provider.answered), agent.name) == (1, 2, None)


async def test_model_object_given_to_one_run_of_an_agent_with_none(world, turns):
    turns()
    agent, model = Agent(capabilities=[FlyteDurability(run_id="r")]), infer_model("openai:gpt-4.1")
    assert await by_run(agent, model=model) == await by_run(agent, model=model)
    assert [exchange.conversation.model for exchange in world.provider.exchanges] == ["gpt-4.1"]


async def test_concurrent_runs_of_one_agent_keep_their_own_records(world):
    world.script = lambda c: Reply(text=f"{c.prompts[0]} {c.model} {c.nonce}")
    agent = Agent(capabilities=[FlyteDurability()])

    async def both():
        runs = [agent.run("a", model=MODEL), agent.run("b", model="openai:gpt-4.1")]
        return [result.output for result in await asyncio.gather(*runs)]

    first = await world.in_task(both)
    assert [output.split()[:2] for output in first] == [["a", "gpt-5"], ["b", "gpt-4.1"]]
    assert (await world.in_task(both), len(world.provider.answered)) == (first, 2)


async def test_overlapping_runs_that_differ_only_in_deps_keep_their_own_records(world):
    world.script = lambda _: Reply(text=uuid.uuid4().hex)  # Equal requests that overlap have the same nonce.
    agent = support(FlyteDurability())

    async def answers(*order):
        return dict(zip(order, await asyncio.gather(*(by_run(agent, deps=n) for n in order)), strict=True))

    first = await world.in_task(lambda: answers(1, 2))
    assert first[1] != first[2]
    assert (await world.in_task(lambda: answers(2, 1)), len(world.provider.answered)) == (first, 2)


async def test_drift_raises_from_the_sdks_own_run(world, turns):
    turns()
    agent = support(FlyteDurability(run_id="r", on_drift="raise"))
    await by_run(agent)
    with pytest.raises(DriftError, match="the instructions"):
        await by_run(agent, instructions="Be firm.")


async def test_leaving_iter_early_keeps_the_work_and_frees_the_run(world):
    agent = support(FlyteDurability(run_id="r"))
    async with agent.iter("Refund it.") as run:
        async for _ in run:
            if world.ran:
                break
    await by_run(agent)
    assert (world.ran, len(world.provider.answered)) == (ALL_FOUR, 5)


async def test_capabilitys_event_handler_gets_text_live(world):
    arrived, waits = threading.Event(), []
    world.script = lambda _: Reply(text="Refunded in full.", after_first_delta=lambda: waits.append(arrived.wait(30)))

    async def handler(ctx, events):
        async for event in events:
            if isinstance(event, PartStartEvent | PartDeltaEvent):
                arrived.set()

    await by_run(support(FlyteDurability(run_id="r", event_stream_handler=handler)))
    assert waits == [True]


class Audit(AbstractCapability):
    id = "audit"

    async def before_run(self, ctx):
        await self.note("start")

    @durable_operation("note")
    async def note(self, what: str) -> str:
        return await _ledger.act_async("note", what=what)


@pytest.mark.parametrize("nested", [False, True])
async def test_durable_operation_runs_once(world, nested):
    audited = Agent(MODEL, instructions="Audited.", capabilities=[Audit(), FlyteDurability()])

    async def ask(ctx: RunContext) -> str:
        return (await audited.run("Check.")).output

    outages = [Failure(400)]

    def script(conversation):
        if "Audited." in conversation.instructions:
            return outages.pop() if outages else Reply(text="Fine.")
        return Reply(text="Done.") if conversation.results else Reply(calls=[Call("ask")])

    world.script = script
    keywords = {"model": MODEL, "tools": [ask]} if nested else {"agent": audited}
    with pytest.raises(Exception, match="scripted failure"):
        await run_agent("Go.", run_id="r", **keywords)
    await run_agent("Go.", run_id="r", **keywords)
    assert world.ran == ["note"]


async def test_capability_that_the_model_loads_is_loaded_again_on_replay(world, turns):
    turns(Call("load_capability", {"id": "orders"}), Call("lookup", {"order": "1"}), Call("lookup", {"order": "2"}))

    def attempt():
        orders = Capability(id="orders", description="Orders.", tools=[_ledger.lookup], defer_loading=True)
        return by_run(Agent("openai:gpt-4.1", capabilities=[orders, FlyteDurability(run_id="r", on_drift="raise")]))

    await world.crash(3, attempt())
    await attempt()
    assert (world.ran, len(world.provider.answered)) == (["lookup", "lookup"], 4)


@pytest.mark.parametrize("keywords", [{"run_id": ""}, {"on_drift": "ignore"}, {"name": ""}])
def test_bad_keyword_is_refused_by_name(keywords):
    with pytest.raises(ConfigError, match=next(iter(keywords))):
        FlyteDurability(**keywords)


@pytest.mark.parametrize(("keywords", "executions"), [({}, 2), ({"on_drift": "continue"}, 1)])
async def test_keyword_that_equals_the_default_wins_over_the_capability(keywords, executions):
    ran = []

    async def refund() -> None:
        ran.append(1)

    for instructions in ("Be brief.", "Be kind."):
        agent = Agent(
            "test", instructions=instructions, tools=[refund], capabilities=[FlyteDurability(on_drift="rerun")]
        )
        await run_agent("Refund it.", agent=agent, run_id="r", **keywords)
    assert len(ran) == executions


@pytest.mark.parametrize(("options", "executions"), [({}, 2), ({"on_drift": "continue"}, 1)])
async def test_sub_agents_own_option_wins_over_its_parents(options, executions):
    ran, instructions = [], ["Be brief.", "Be kind."]

    class OutageError(BaseException): ...

    async def refund() -> None:
        ran.append(1)

    async def delegate() -> str:
        clerk = Agent(
            "test", instructions=instructions.pop(), tools=[refund], capabilities=[FlyteDurability(**options)]
        )
        output = (await clerk.run("Refund it.")).output
        if instructions:
            raise OutageError
        return output

    with pytest.raises(OutageError):
        await run_agent("Go.", model="test", tools=[delegate], run_id="r", on_drift="rerun")
    await run_agent("Go.", model="test", tools=[delegate], run_id="r", on_drift="rerun")
    assert len(ran) == executions


def test_capability_refuses_a_keyword_that_it_does_not_have():
    with pytest.raises(TypeError, match="memory_key"):
        FlyteDurability(memory_key="ann")


async def test_runs_own_capability_wins_over_the_agents(world, turns):
    turns()
    agent = support(FlyteDurability(run_id="agents", labels={"team": "north"}))
    outputs = [await by_run(agent, capabilities=[FlyteDurability(run_id="own")]) for _ in range(2)]
    assert (await run_agent("Refund it.", agent=agent, capabilities=[FlyteDurability(run_id="own")])) == outputs[0]
    info = await Runs().get("own")
    assert (info.labels, info.output, len(world.provider.answered)) == ({"team": "north"}, outputs[1], 1)


async def test_sdks_own_run_id_names_a_run_that_has_no_other_id(world):
    agent = support(FlyteDurability())
    await world.crash(5, by_run(agent, run_id="order-42"))
    assert await by_run(agent, run_id="order-42") == (await Runs().get("order-42")).output
    assert (world.ran, len(world.provider.answered)) == (ALL_FOUR, 5)


def test_import_names_a_private_name_that_has_gone(monkeypatch):
    monkeypatch.delattr(Model, "_run_scope")
    with pytest.raises(ImportError, match=r"`Model._run_scope` has gone.*pydantic-ai-slim"):
        runpy.run_path(_sdk.__file__)


async def test_time_in_a_providers_details_keeps_its_type(world, turns):
    turns()
    agent = support(FlyteDurability(run_id="r"))
    first, replayed = [(await agent.run("Hello.")).response.provider_details for _ in range(2)]
    assert (type(first["timestamp"]), replayed) == (datetime.datetime, first)


@pytest.mark.parametrize("is_agents_own", [True, False])
async def test_realtime_session_is_refused_by_name(world, is_agents_own):
    agent = Agent(capabilities=[FlyteDurability()] * is_agents_own)
    keywords = {} if is_agents_own else {"capabilities": [FlyteDurability()]}
    with pytest.raises(ConfigError, match=r"A realtime session cannot be recorded.*each run that is not realtime"):
        async with agent.realtime("openai:gpt-realtime", **keywords).session():
            pass
    assert not world.provider.exchanges
