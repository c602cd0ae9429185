import asyncio
import dataclasses
import inspect
import threading

import agents
import pytest

from flyteplugins.agents.core import ConfigError, Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.core.testing._world import calling
from flyteplugins.agents.openai import Runner, tool


def support(world, **options):
    return world.driver.agent("support", tools=[agents.function_tool(_ledger.lookup)], **options)


def describe(event):
    if event.type == "raw_response_event":
        return event.data.to_dict()
    return (event.name, event.item.to_input_item()) if event.type == "run_item_stream_event" else event.new_agent.name


def test_runner_takes_the_sdks_arguments():
    from flyteplugins.agents.core._keywords import declared_keywords

    for name in ("run", "run_sync", "run_streamed"):
        assert declared_keywords(getattr(Runner, name)) > declared_keywords(getattr(agents.Runner, name))
    ours, theirs = (list(inspect.signature(one.run_streamed).parameters) for one in (Runner, agents.Runner))
    assert ours[: len(theirs)] == theirs


async def test_run_sync_replays(world):
    world.script, agent = calling("lookup"), agents.Agent("support", tools=[agents.function_tool(_ledger.lookup)])
    first, second = [await asyncio.to_thread(Runner.run_sync, agent, "Hi.", run_id="r") for _ in range(2)]
    assert (type(second), second.final_output, world.steps) == (agents.RunResult, first.final_output, 3)


async def test_max_turns_is_the_sdks(world, through, method):
    world.script, agent = calling(*["lookup"] * 11), support(world)
    with pytest.raises(agents.MaxTurnsExceeded) as raised:
        await through(method, agent, "Hi.", run_id="r")
    assert raised.value.run_data.last_agent is agent
    await through(method, agent, "Hi.", run_id="r", max_turns=None)
    assert (len(world.ran), len(world.provider.answered)) == (11, 12)


async def test_every_run_of_a_task_resumes(world, through, method):
    async def program():
        agent = support(world)
        drafts = await asyncio.gather(*(through(method, agent, "Draft.") for _ in range(2)))
        history = [*drafts[0].to_input_list(), {"role": "user", "content": "Again."}]
        outputs.append([one.final_output for one in (*drafts, await through(method, agent, history))])
        if len(outputs) == 1:
            raise OSError("The task fails after its runs.")

    def script(asked):
        if len(asked.prompts) == 1:
            both_drafts.wait(60)
        # Equal requests that overlap get the same nonce, so only the tool's receipt tells the drafts apart.
        return Reply(text=f"{asked.nonce} {asked.results[0].text}") if asked.results else calling("lookup")(asked)

    outputs, both_drafts, world.script = [], threading.Barrier(2), script
    await world.in_task(program, retries=1)
    assert (outputs[0], len(set(outputs[0]))) == (outputs[1], 3)
    assert (len(world.ran), len(world.provider.answered)) == (2, 5)


async def test_runs_of_a_guardrail_and_of_a_tool_are_paid_for_once(world):
    @agents.input_guardrail(run_in_parallel=False)
    async def screen(context, agent, text):
        verdict = await Runner.run(world.driver.agent("screen"), "Is it safe?", context=context.context)
        return agents.GuardrailFunctionOutput(verdict.final_output, tripwire_triggered=False)

    async def research(order: str) -> str:
        found = await Runner.run(world.driver.agent("researcher"), "Research.")
        return found.final_output + await _ledger.lookup(order)

    def run():
        agent = world.driver.agent("support", tools=[agents.function_tool(research)], input_guardrails=[screen])
        return Runner.run(agent, "Hi.", run_id="r")

    world.script = lambda asked: calling("research")(asked) if asked.tools else Reply(text="Fine.")
    await world.crash(3, run())
    await run()
    prompts = [exchange.conversation.prompts for exchange in world.provider.answered]
    assert (prompts, world.ran) == ([["Is it safe?"], ["Hi."], ["Research."], ["Hi."]], ["lookup"])


async def test_what_a_handoff_callback_changed_comes_back(like_bare):
    @dataclasses.dataclass
    class Trip:
        flight: str | None = None
        seat: str | None = None

    async def program(run, world):
        async def find_flight(context):
            context.context.flight = await _ledger.lookup("flight")

        async def book(context: agents.RunContextWrapper[Trip], seat: str) -> str:
            context.context.seat = seat
            return await _ledger.act_async("book", flight=context.context.flight)

        booking, trip = world.driver.agent("booking", tools=[agents.function_tool(book)]), Trip()
        triage = world.driver.agent("triage", handoffs=[agents.handoff(booking, on_handoff=find_flight)])
        first = await run(triage, "Change my seat.", context=trip)
        assert first.last_agent is booking
        await run(booking, [*first.to_input_list(), {"role": "user", "content": "Thanks."}], context=trip)
        return dataclasses.asdict(trip)

    _, trip = await like_bare(program, in_turns([Call("transfer_to_booking")], [Call("book", {"seat": "4A"})]))
    assert trip == {"flight": "lookup #1 done: flight", "seat": "4A"}


@pytest.mark.exhaustive
async def test_hooks_tools_and_handoffs_each_change_the_context_once(like_bare):
    async def program(run, world):
        class Hooks(agents.RunHooks):
            async def on_tool_start(self, context, agent, tool):
                context.context["log"].append(f"start {tool.name}")

            async def on_tool_end(self, context, agent, tool, result):
                context.context["ended"] += 1

            async def on_handoff(self, context, from_agent, to_agent):
                context.context["log"].append(f"to {to_agent.name}")

        async def book(context: agents.RunContextWrapper, order: str) -> str:
            context.context["log"].append(f"book {order}")
            return await _ledger.act_async("book", order=order)

        hooks, state = Hooks(), {"log": [], "ended": 0}
        clerk = world.driver.agent("clerk", instructions="Clerk", tools=[agents.function_tool(book)])
        booking = clerk.clone(
            name="booking", instructions="", tools=[*clerk.tools, clerk.as_tool("ask", "", hooks=hooks)]
        )
        handoff = agents.handoff(booking, on_handoff=lambda context: context.context["log"].append("on_handoff"))
        await run(world.driver.agent("triage", handoffs=[handoff]), "Hi.", context=state, hooks=hooks)
        return state

    inner = in_turns([Call("book", {"order": "2"})])
    outer = in_turns([Call("transfer_to_booking")], [Call("book", {"order": "1"})], [Call("ask", {"input": "Go."})])
    _, state = await like_bare(program, lambda asked: inner(asked) if list(asked.tools) == ["book"] else outer(asked))
    log = ["on_handoff", "to booking", "start book", "book 1", "start ask", "start book", "book 2"]
    assert state == {"log": log, "ended": 3}


@pytest.mark.exhaustive
async def test_our_options_do_not_pretend_under_the_sdks_own_runner(world, caplog):
    unsafe, gated = tool(_ledger.lookup, retry_safe=False), tool(_ledger.refund, requires_approval=True)
    world.script = calling("lookup", "refund")
    with pytest.raises(agents.UserError, match=r"refund.*approval"):
        await agents.Runner.run(world.driver.agent("support", tools=[unsafe, gated]), "Hi.")
    assert world.ran == ["lookup"]
    assert "`lookup` has retry_safe=False, but was called outside a run" in caplog.text


async def test_stream_has_the_sdks_events_with_the_users_agents(tmp_path, world):
    seen = []
    for runner, options in ((agents.Runner, {}), (Runner, {"run_id": "r"})):
        with type(world)(world.driver, tmp_path / runner.__module__) as own:
            own.script = in_turns([Call("transfer_to_support")], [Call("lookup", {"order": "7"})])
            specialist = support(own)
            triage = own.driver.agent("triage", handoffs=[specialist])
            result = runner.run_streamed(triage, "Hi.", **options)
            assert (type(result), result.is_complete, result.current_agent) == (
                agents.RunResultStreaming,
                False,
                triage,
            )
            events = [event async for event in result.stream_events()]
        shown = [
            getattr(event, "new_agent", None) or event.item.agent for event in events if not hasattr(event, "data")
        ]
        assert {id(agent) for agent in shown} == {id(triage), id(specialist)}
        assert (result.is_complete, result.last_agent is specialist) == (True, True)
        seen.append((list(map(describe, events)), result.to_input_list(), result.context_wrapper.usage))
    assert seen[1] == seen[0]


async def test_text_arrives_live_and_again_in_a_replay(world):
    heard = threading.Event()
    world.script = lambda _: Reply(text="Good morning.", after_first_delta=lambda: heard.wait(60))

    async def deltas():
        async for event in Runner.run_streamed(support(world), "Hi.", run_id="r").stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta, len(world.provider.answered)
                heard.set()

    live, replayed = [[delta async for delta in deltas()] for _ in range(2)]
    assert (live[0], replayed) == (("Good", 0), [("Good morning.", 1)])


async def test_replayed_raw_events_are_the_live_ones_with_whole_deltas(world):
    async def raw_events():
        events, mcp = [], {"type": "mcp", "server_label": "shop", "headers": {"Authorization": "Bearer hidden"}}
        agent = world.driver.agent("a", tools=[agents.function_tool(_ledger.lookup), agents.HostedMCPTool(mcp)])
        async for event in Runner.run_streamed(agent, "Hi.", run_id="r").stream_events():
            if event.type == "raw_response_event":
                hidden = {"sequence_number": True, "response": {"tools": {"__all__": {"headers"}}}}
                data = event.data.model_dump(exclude=hidden)
                if "delta" in data and "delta" in events[-1]:
                    events[-1]["delta"] += data["delta"]
                else:
                    events.append(data)
        return events

    world.script = calling("lookup")
    live = await raw_events()
    assert (await raw_events(), world.steps) == (live, 3)
    assert b"Bearer hidden" not in world.stored()


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
async def test_cancelled_stream_can_be_resumed(world, mode):
    world.script = calling("lookup", "lookup")
    result = Runner.run_streamed(support(world), "Hi.", run_id="r")
    async for event in result.stream_events():
        if getattr(event, "name", None) == "tool_output":
            result.cancel(mode)
    assert (result.is_complete, result.final_output, world.steps) == (True, None, 2)
    assert (await Runs().get("r")).status != "finished"
    assert "reference" in (await Runner.run(support(world), "Hi.", run_id="r")).final_output
    assert world.steps == 5


async def test_stream_that_stopped_after_a_turn_goes_on_from_its_state(world):
    world.script, agent = calling("lookup", "lookup"), support(world)
    for _ in range(2):
        result = Runner.run_streamed(agent, "Hi.", run_id="r")
        async for event in result.stream_events():
            if getattr(event, "name", None) == "tool_called":
                result.cancel("after_turn")
        assert "reference" in (await Runner.run(agent, result.to_state(), run_id="r")).final_output
        assert world.steps == 5


async def test_cancelled_consumer_ends_the_run_at_once(world):
    async def hang(order: str) -> str:
        started.set()
        return await asyncio.Future()

    async def consume():
        async for _ in result.stream_events():
            pass

    started, world.script = asyncio.Event(), calling("hang")
    result = Runner.run_streamed(world.driver.agent("a", tools=[agents.function_tool(hang)]), "Hi.", run_id="r")
    consumer = asyncio.ensure_future(consume())
    await started.wait()
    consumer.cancel()
    await asyncio.wait([consumer, result.run_loop_task])
    assert (consumer.cancelled(), (await Runs().get("r")).status) == (True, "unfinished")


async def test_stream_raises_a_tripwire_and_a_refusal(world, through):
    trip = agents.InputGuardrail(lambda *_: agents.GuardrailFunctionOutput(None, True), run_in_parallel=False)
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        await through("Runner.run_streamed", support(world, input_guardrails=[trip]), "Hi.", run_id="r")
    with pytest.raises(ConfigError, match="conversation_id="):
        await through("Runner.run_streamed", support(world), "Hi.", conversation_id="conv_1")
    assert world.provider.exchanges == []


@pytest.mark.exhaustive
async def test_run_sync_runs_async_tools_on_the_callers_thread(world):
    async def where() -> str:
        return str(threading.get_ident())

    def program():
        Runner.run_sync(world.driver.agent("a", tools=[agents.function_tool(where)]), "Hi.", run_id="r")
        return str(threading.get_ident())

    world.script = in_turns([Call("where")])
    assert await asyncio.to_thread(program) == world.last.results[0].text


@pytest.mark.exhaustive
async def test_ctrl_c_in_run_sync_keeps_the_result_of_a_running_sync_tool(world):
    def reserve(order: str) -> str:
        loop.call_soon_threadsafe(press_ctrl_c)
        interrupted.wait(60)
        return _ledger.reserve(order)

    def press_ctrl_c():
        raise KeyboardInterrupt

    def agent():
        return world.driver.agent("a", tools=[agents.function_tool(reserve)])

    def program():
        asyncio.set_event_loop(loop)
        with pytest.raises(KeyboardInterrupt):
            Runner.run_sync(agent(), "Hi.", run_id="r")
        asyncio.set_event_loop(None)

    world.script, loop, interrupted = calling("reserve"), asyncio.new_event_loop(), threading.Event()
    first = asyncio.ensure_future(asyncio.to_thread(program))
    await asyncio.to_thread(world.wait_until, lambda: world.steps and world.recorded("end"))
    interrupted.set()
    await first
    await asyncio.wait_for(Runner.run(agent(), "Hi.", run_id="r"), 60)  # On another loop.
    loop.close()
    assert (world.ran, world.steps) == (["reserve"], 3)
