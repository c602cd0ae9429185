"""An uncrashed run: its entry points, results and reports."""

import asyncio
import uuid
from typing import Any

import flyte.ai.agents
import pydantic
import pytest

from ... import (
    ChatAgent,
    ConfigError,
    register_call_wrapper,
    register_instrumentor,
    unregister_call_wrapper,
    unregister_instrumentor,
)
from .. import _ledger
from .._provider import Call, Conversation, Reply
from .._surface import assert_adapter_conforms
from .._world import PROMPT, World
from .base import ALL_FOUR, Scenarios, echo, once


class Verdict(pydantic.BaseModel):
    approved: bool
    reference: str


class Ticket(Verdict):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


class Running(Scenarios):
    """Running"""

    async def test_surface(self) -> None:
        """The five names, with the shared keywords"""
        assert_adapter_conforms(self.driver.adapter)

    async def test_entry_points_agree(self, world: World) -> None:
        """Async, sync and result entry points give the same answer"""
        adapter, keywords = self.driver.adapter, world.built(run_id="order-42", instructions="Be brief.")
        output = await asyncio.to_thread(adapter.run_agent_sync, PROMPT, **keywords)
        assert output == f"All done, reference {world.last.nonce}."
        assert await adapter.run_agent(PROMPT, **keywords) == output
        result = await adapter.run_agent_result(PROMPT, **keywords)
        assert (result.output, result.run_id) == (output, "order-42")
        assert result.native is not None
        assert (world.ran, len(world.provider.answered)) == (ALL_FOUR, 5)
        assert "Be brief." in world.last.instructions

    async def test_usage_tells_paid_from_replayed(self, world: World) -> None:
        """Usage is summed over attempts, and says what this attempt paid"""
        await world.crash(4, world.run(run_id="order-42"))
        usage = (await world.run(run_id="order-42")).usage
        assert (usage.requests, usage.input_tokens, usage.output_tokens) == (5, 500, 50)
        assert (usage.paid.total_tokens, usage.replayed.total_tokens) == (330, 220)

    async def test_typed_output(self, world: World) -> None:
        """Typed output is an instance, live and replayed"""

        def script(conversation: Conversation) -> Reply:
            if conversation.results:
                return Reply(output={"approved": True, "reference": conversation.nonce})
            return Reply(calls=[Call("lookup", {"order": "7"})])

        world.script = script
        live, replayed = [(await world.run(output_type=Verdict, run_id="order-42")).output for _ in range(2)]
        assert live == replayed == Verdict(approved=True, reference=world.provider.answered[1].conversation.nonce)
        assert (len(world.provider.answered), world.ran) == (2, ["lookup"])

    async def test_new_id_in_typed_output_is_replayed(self, world: World) -> None:
        """An id that the output type generates is the same in a replay"""
        world.script = lambda _: Reply(output={"approved": True, "reference": "r"})
        live, replayed = [(await world.run(tools=[], output_type=Ticket, run_id="order-42")).output for _ in range(2)]
        assert (replayed, type(replayed.id)) == (live, uuid.UUID)

    async def test_prebuilt_agent_is_not_changed(self, world: World) -> None:
        """A prebuilt agent keeps no trace of a run, or of tools added for it"""
        world.script = once("lookup", {"order": "7"})
        agent = self.driver.prebuilt(name="a", instructions="Help.", tools=[self.driver.native_tool(_ledger.lookup)])
        await world.run_with({**agent, "tools": [_ledger.notify], "run_id": "first"})
        assert set(world.last.tools) == {"lookup", "notify"}
        await world.run_with({**agent, "run_id": "second"})
        assert set(world.last.tools) == {"lookup"}
        assert (world.ran, len(world.provider.answered)) == (["lookup", "lookup"], 4)

    async def test_task_tools_are_child_actions(self, world: World) -> None:
        """A task tool runs as a child action of its own"""
        await world.in_task(world.run)
        lookup, reserve, refund, notify = (execution.action for execution in world.executions)
        assert lookup == reserve is not None
        assert len({lookup, refund, notify}) == 3

    async def test_report_shows_steps_and_keeps_text_as_text(self, world: World) -> None:
        """The task report shows each step, with markup escaped"""
        world.script = once("lookup", {"order": "<script>alert(1)</script>"})
        await world.in_task(lambda: world.run(observability=False))
        assert not world.report.exists()
        await world.in_task(world.run)
        report = world.report.read_text()
        assert "turn-1/call-1 · replayed" in report
        assert "&lt;script&gt;alert(1)" in report
        assert "<script>alert(1)" not in report

    async def test_events_reach_flytes_progress_callback(self, world: World) -> None:
        """Events reach Flyte's `agent_progress_cb`, and `ChatAgent` serves the agent as Flyte's `AgentProtocol`"""
        heard: list[flyte.ai.agents.AgentEvent] = []

        async def hear(event: flyte.ai.agents.AgentEvent) -> None:
            heard.append(event)

        world.script = once("lookup", {"order": "7"})
        agent = ChatAgent(self.driver.adapter.run_agent, **world.built(tools=[_ledger.lookup]))
        flyte.ai.agents.agent_progress_cb.set(hear)
        result = await agent.run.aio("And order 7?", [{"role": "user", "content": "I am Ann."}], run_id="chat")
        turn = ["turn_start", "message", "turn_end"]
        assert [event.type for event in heard] == ["agent_start", *turn, "tool_start", "tool_end", *turn, "agent_end"]
        assert result.summary == heard[-3].data["content"] == f"All done, reference {world.last.nonce}."
        assert "I am Ann." in world.last.prompts[0]
        assert isinstance(agent, flyte.ai.agents.AgentProtocol)
        assert [tool["signature"] for tool in agent.tool_descriptions()] == ["lookup(order: string)"]

    async def test_instrumentation_hooks(self, world: World) -> None:
        """Instrumentors and call wrappers see each run, and a broken one does not stop it"""
        world.script, seen, name = echo, [], self.driver.instrumentation_name

        def instrumentor(payload: Any) -> Any:
            seen.append("payload")
            raise RuntimeError("broken")

        def wrapper(call: Any) -> Any:
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                seen.append("call")
                return call(*args, **kwargs)

            return wrapped

        register_instrumentor(name, instrumentor)
        register_call_wrapper(name, wrapper)
        try:
            assert (await world.run("Hello", durable=False)).output.startswith("Hello")
        finally:
            unregister_instrumentor(name)
            unregister_call_wrapper(name)
        assert seen == ["payload", "call"]

    @pytest.mark.parametrize(
        ("keywords", "error", "message"),
        [
            pytest.param({"instrucions": "x"}, TypeError, "instrucions", id="unknown"),
            pytest.param({"on_drift": "ignore"}, ConfigError, "on_drift", id="on_drift"),
            pytest.param({"run_id": ""}, ConfigError, "run_id", id="run_id"),
            pytest.param({"tools": [_ledger.lookup] * 2}, ConfigError, "Two tools are called `lookup`", id="twins"),
            pytest.param({"tools": ["lookup"]}, ConfigError, "not 'lookup'", id="tool"),
        ],
    )
    async def test_bad_keywords_are_refused_at_once(
        self, world: World, keywords: dict[str, Any], error: type[Exception], message: str
    ) -> None:
        """A bad keyword is refused by name before the first model call"""
        with pytest.raises(error, match=message):
            await world.run(**keywords)
        assert world.provider.exchanges == []
