"""A cancelled or aborted run ends and can be resumed, whatever its tools and nodes make of the interruption."""

import asyncio

import pytest
from google.adk.agents import BaseAgent, Context, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event, EventActions
from google.adk.tools import AgentTool, ToolContext
from google.adk.workflow import Workflow, node
from google.genai import types

from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.core.testing._suite.suspension import swallow_cancellation

SHAPES = {
    "tool": lambda agent, refund: agent("a", tools=[refund]),
    "agent tool": lambda agent, refund: agent("a", tools=[AgentTool(agent("b", tools=[refund]))]),
    "agent tool without plug-ins, in a sequence": lambda agent, refund: SequentialAgent(
        name="s", sub_agents=[agent("a", tools=[AgentTool(agent("b", tools=[refund]), include_plugins=False)])]
    ),
    "parallel agent": lambda agent, refund: ParallelAgent(name="p", sub_agents=[agent("a", tools=[refund])]),
    "agent node": lambda agent, refund: Workflow(name="w", edges=[("START", agent("a", tools=[refund]))]),
    "function node": lambda agent, refund: Workflow(name="w", edges=[("START", refund)]),
}


def call_the_only_tool(conversation):
    if conversation.results:
        return Reply(text=f"Done: {conversation.results[-1].text}")
    if "run_code" in conversation.tools:
        return Reply(calls=[Call("run_code", {"code": "await b(request='Refund it.')"})])
    return Reply(calls=[Call("b", {"request": "Refund it."}) if "b" in conversation.tools else Call("refund", {})])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", ["raises", "returns"])
@pytest.mark.parametrize("entry", ["run_agent", pytest.param("runner", marks=pytest.mark.exhaustive)])
async def test_cancelled_run_ends_and_can_be_resumed(world, chat, entry, ending, shape):
    started, executions = asyncio.Event(), []

    async def refund() -> str:
        """Refund the order."""
        executions.append("refund")
        if not started.is_set():
            await swallow_cancellation(started, ending)
        return "Refunded."

    def build():
        return SHAPES[shape](world.driver.agent, refund)

    def run():
        return talk.send() if entry == "runner" else world.run_with({"agent": build(), "run_id": "order-7"})

    world.script, talk = call_the_only_tool, chat(build)
    running = asyncio.ensure_future(run())
    await started.wait()
    steps = world.steps
    running.cancel()
    await asyncio.wait([running])
    assert (running.cancelled(), world.steps) == (True, steps)
    await run()
    assert len(executions) == (2 if ending == "raises" else 1)


@pytest.mark.parametrize("rounds", range(4))
async def test_cancellation_just_as_a_parallel_call_fails(world, rounds):
    """`asyncio.gather` then raises the call's error, and drops the cancellation."""
    other_has_run = asyncio.Event()

    def cancel_after(rounds):
        asyncio.get_running_loop().call_soon(cancel_after, rounds - 1) if rounds else running.cancel()

    async def refund() -> str:
        """Refund the order."""
        await other_has_run.wait()
        await asyncio.sleep(0.01)
        raise ConnectionError("The bank is down.")

    async def other() -> str:
        """Do something else."""
        return "Done."

    async def linger(**_):
        other_has_run.set()
        await asyncio.Event().wait()

    hooks = {"after_tool_callback": linger, "on_tool_error_callback": lambda **_: cancel_after(rounds)}
    agent = node(world.driver.agent("a", tools=[refund, other], **hooks), timeout=60)
    world.script = lambda _: Reply(calls=[Call("refund", {}), Call("other", {})])
    running = asyncio.ensure_future(world.run_with({"agent": Workflow(name="w", edges=[("START", agent)])}))
    await asyncio.wait([running])
    assert (running.cancelled(), len(world.provider.exchanges)) == (True, 1)


async def test_runner_ends_if_a_callback_swallows_its_cancellation(world, chat):
    started = asyncio.Event()

    async def check(**_):
        await swallow_cancellation(started, "returns")  # As `asyncio.wait_for` may in Python 3.11.

    world.script, agent = lambda _: Reply(text="Done."), world.driver.agent("a", before_model_callback=check)
    running = asyncio.ensure_future(chat(lambda: SequentialAgent(name="s", sub_agents=[agent])).send())
    await started.wait()
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()


def in_a_function_tool(agent, refund):
    async def b(request: str, tool_context: ToolContext) -> str:
        """Ask the specialist."""
        specialist = AgentTool(agent("c", tools=[refund]))
        return await specialist.run_async(args={"request": request}, tool_context=tool_context)

    return agent("a", tools=[b])


def in_a_node(agent, refund):
    async def ask(ctx: Context) -> str:
        return await ctx.run_node(agent("a", tools=[refund]), "Refund it.")

    return Workflow(name="w", edges=[("START", node(ask, rerun_on_resume=True))])


def in_a_custom_agent(agent, refund):
    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            async for event in self.sub_agents[0].run_async(ctx):
                yield event

    return Custom(name="c", sub_agents=[SHAPES["agent tool"](agent, refund)])


def with_hooks_in_a_sequence(agent, refund):
    def check(tool_response, **_):
        return {"checked": tool_response}

    asking = agent("a", tools=[AgentTool(agent("b", tools=[refund]))], after_tool_callback=check)
    return SequentialAgent(name="s", sub_agents=[asking])


NESTED = {
    "agent tool": SHAPES["agent tool"],
    "code mode": SHAPES["agent tool"],
    "sequence": with_hooks_in_a_sequence,
    "function tool": in_a_function_tool,
    "node": in_a_node,
    "custom agent": in_a_custom_agent,
}


@pytest.mark.parametrize("shape", NESTED)
async def test_agent_that_an_abort_cut_short_is_resumed(world, chat, shape):
    signal, refunds = asyncio.Event(), []

    async def refund() -> str:
        """Refund the order."""
        if not signal.is_set():
            signal.set()
            await asyncio.Event().wait()
        refunds.append("refund")
        return "Refunded."

    world.script = call_the_only_tool
    talk = chat(lambda: NESTED[shape](world.driver.agent, refund), code_mode=shape == "code mode", on_drift="raise")
    assert (await talk.send(abort_signal=signal))[-1].error_code == "INVOCATION_ABORTED"
    await talk.send()
    assert (refunds, "Refunded." in world.last.results[-1].text) == (["refund"], True)
    assert "aborted" not in str(await talk.stored())


async def test_parallel_agents_that_an_abort_cut_short_keep_the_order_in_which_they_end(world, chat):
    signal = asyncio.Event()

    def build():
        ended = asyncio.Event()

        async def wait(callback_context):
            await ended.wait()

        left = world.driver.agent("left", output_key="last", before_agent_callback=wait)
        hooks = {"before_agent_callback": lambda **_: signal.set(), "after_agent_callback": lambda **_: ended.set()}
        both = ParallelAgent(name="both", sub_agents=[left, world.driver.agent("right", output_key="last", **hooks)])
        return SequentialAgent(name="line", sub_agents=[both, world.driver.agent("sum", instruction="Last: {last}")])

    world.script = lambda conversation: Reply(text="left" if '"left"' in conversation.instructions else "other")
    talk = chat(build, on_drift="raise")
    await talk.send(abort_signal=signal)
    await talk.send()
    assert ("Last: left" in world.last.instructions, (await talk.session()).state["last"]) == (True, "left")
    assert len(world.provider.answered) == 3


@pytest.mark.parametrize("later", ["callback", "custom agent"])
@pytest.mark.parametrize("root", [SequentialAgent, LoopAgent])
async def test_no_agent_starts_after_an_abort(world, chat, root, later):
    signal, drafts = asyncio.Event(), []

    def gate(callback_context):
        drafts.append(callback_context.state.get("draft"))
        return None if drafts[-1] else types.ModelContent("Nothing to review.")

    class Publish(BaseAgent):
        async def _run_async_impl(self, ctx):
            drafts.append(ctx.session.state.get("draft"))
            for event in ():
                yield event

    def build():
        write = world.driver.agent("write", output_key="draft", before_agent_callback=lambda **_: signal.set())
        then = world.driver.agent("review", before_agent_callback=gate) if later == "callback" else Publish(name="p")
        return root(name="s", sub_agents=[write, then], **({"max_iterations": 1} if root is LoopAgent else {}))

    world.script, talk = lambda _: Reply(text="Text."), chat(build, on_drift="raise")
    assert [event.error_code for event in await talk.send(abort_signal=signal)] == ["INVOCATION_ABORTED"]
    await talk.send()
    assert (drafts, len(world.provider.answered)) == (["Text."], 2 if later == "callback" else 1)


async def test_session_gets_what_a_callback_says_of_the_finished_agent_not_the_aborted_one(world, chat):
    signal = asyncio.Event()

    def report(callback_context):
        return types.ModelContent(f"Result: {callback_context.state.get('draft')}")

    def build():
        hooks = {"before_agent_callback": lambda **_: signal.set(), "after_agent_callback": report}
        return SequentialAgent(name="s", sub_agents=[world.driver.agent("write", output_key="draft", **hooks)])

    world.script, talk = lambda _: Reply(text="Text."), chat(build, on_drift="raise")
    await talk.send(abort_signal=signal)
    await talk.send()
    assert [event.content.parts[0].text for event in (await talk.session()).events] == ["Go.", "Text.", "Result: Text."]


@pytest.mark.parametrize("is_set_already", [False, True])
async def test_aborted_run_keeps_the_message_and_the_state_that_bare_adk_keeps(world, chat, is_set_already):
    async def after_an_abort(bare):
        signal = asyncio.Event()

        class Pay(BaseAgent):
            async def _run_async_impl(self, ctx):
                signal.set()
                yield Event(author=self.name, actions=EventActions(state_delta={"paid": True}))

        if is_set_already:
            signal.set()
        await (talk := chat(lambda: Pay(name="pay"), bare=bare)).send(abort_signal=signal)
        state, events = await talk.stored()
        return state, [event for event in events if "ABORTED" not in event]

    state, events = await after_an_abort(bare=False)
    assert (state, events) == await after_an_abort(bare=True)
    assert len(events) == (1 if is_set_already else 2)
