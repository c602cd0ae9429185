"""A person, or a callback, signs off on a call: once, and before it runs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import pytest

from ... import Decision, RunResult
from .. import _ledger
from .._provider import Call, Conversation, Reply
from .._world import CrashedError, World
from .base import Scenarios, in_turns, once

Start = Callable[[], Coroutine[Any, Any, RunResult[Any]]]


class Approver:
    def __init__(self, answer: object = True) -> None:
        self.answer = answer
        self.asked: list[tuple[str, dict[str, Any]]] = []

    def __call__(self, tool: Any, args: dict[str, Any]) -> Any:
        self.asked.append((tool.name, args))
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


async def die_while_waiting(world: World, start: Start, count: int = 1) -> list[Any]:
    """Crash a run once `count` calls wait for a decision, and give those."""
    attempt = asyncio.ensure_future(world.attempt(start()))
    waiting = await world.waiting(attempt, count)
    world.crash_now()
    with pytest.raises(CrashedError):
        await attempt
    return waiting


class Approval(Scenarios):
    """Approval"""

    def gated(self, target: Any = _ledger.refund, **options: Any) -> Any:
        return self.driver.adapter.tool(target, **{"requires_approval": True, **options})

    async def test_run_waits_for_the_command_that_it_prints(self, world: World, caplog: Any) -> None:
        """A run waits, prints the command that answers it, and records who decided"""
        world.script = once("refund", {"order": "7"})

        async def events() -> list[Any]:
            return [event async for event in world.stream(tools=[self.gated()], run_id="order-7")]

        running = asyncio.ensure_future(events())
        (request,) = await world.waiting(running)
        assert (request["run"], request["tool"], request["args"], world.ran) == (
            "order-7",
            "refund",
            {"order": "7"},
            [],
        )
        await world.command("approve", request["id"][:6])
        (decision,) = [event.data for event in await running if event.type == "approval_decision"]
        assert (world.ran, decision["approved"]) == (["refund"], True)
        assert f"flyte agents approve {request['id']}" in caplog.text
        assert f'"by":"{decision["by"]}"'.encode() in world.stored()

    @pytest.mark.parametrize("answer", [False, Decision(False, "Too much."), "yes", 1, None], ids=repr)
    async def test_denied_tool_never_runs(self, world: World, answer: object) -> None:
        """A denial, or any answer but a clear yes, goes to the model and is not asked for again"""
        world.script, approver = once("refund", {"order": "7"}), Approver(answer)
        for _ in range(2):
            await world.run(tools=[self.gated()], approval_callback=approver, run_id="order-7")
        assert (world.ran, approver.asked) == ([], [("refund", {"order": "7"})])
        assert "denied" in world.last.results[0].text
        assert ("Too much." in world.last.results[0].text) == isinstance(answer, Decision)

    async def test_predicate_gates_some_calls(self, world: World) -> None:
        """A predicate picks the calls that need approval, and one decision covers one call"""
        world.script = in_turns(*([Call("refund", {"order": order})] for order in ("small", "big", "big")))
        tools, approver = [self.gated(requires_approval=lambda args: args["order"] == "big")], Approver()
        await world.run(tools=tools, approval_callback=approver, durable=False)
        assert (world.ran, approver.asked) == (["refund"] * 3, [("refund", {"order": "big"})] * 2)

    async def test_failing_approver_never_runs_the_tool(self, world: World) -> None:
        """A callback that raises fails the attempt, and the retry asks again"""
        world.script, approver = once("refund", {"order": "7"}), Approver(ConnectionError("The chat is down."))
        with pytest.raises(ConnectionError, match="The chat is down"):
            await world.run(tools=[self.gated()], approval_callback=approver, run_id="order-7")
        assert (world.ran, len(world.provider.answered)) == ([], 1)
        approver.answer = True
        await world.run(tools=[self.gated()], approval_callback=approver, run_id="order-7")
        assert (world.ran, len(world.provider.answered)) == (["refund"], 2)

    async def test_slow_answer_outlasts_the_sdks_time_limit(self, world: World) -> None:
        """An answer that takes longer than the SDK's own time limit runs the tool only then, and once"""

        async def slow(tool: object, args: object) -> bool:
            await asyncio.sleep(1.3)
            return world.ran == []

        world.script = once("lookup", {"order": "7"})
        tool_options, keywords = self.driver.time_limit(1)
        tools = [self.gated(_ledger.lookup, **tool_options)]
        await world.run(tools=tools, approval_callback=slow, run_id="order-7", **keywords)
        assert (world.ran, world.last.results[0].text.count("lookup #1 done")) == (["lookup"], 1)

    @pytest.mark.parametrize("approver", ["person", "callback"])
    async def test_timeout_denies(self, world: World, approver: str) -> None:
        """A call that nobody approves in time is denied"""

        async def never(tool: object, args: object) -> bool:
            return await asyncio.Future[bool]()

        world.script, callback = once("refund", {"order": "7"}), never if approver == "callback" else None
        await world.run(tools=[self.gated()], approval_timeout=0.2, approval_callback=callback, run_id="order-7")
        assert (world.ran, await world.approvals()) == ([], [])
        assert "in time" in world.last.results[0].text

    async def test_approval_survives_a_crash_and_a_new_context(self, world: World) -> None:
        """An approved call that was interrupted is not asked about again, whatever context the retry has"""
        world.script, approver = once("refund", {"order": "7"}), Approver()
        keywords = {"tools": [self.gated()], "approval_callback": approver, "run_id": "order-7"}
        await world.crash(1, world.run(**keywords))
        await world.run(**keywords, **self.driver.user_context())
        assert (world.ran, len(approver.asked)) == (["refund"], 1)

    async def test_several_calls_wait_at_once_across_a_crash(self, world: World) -> None:
        """Calls that wait together each get their own decision, given while the run is dead or alive"""
        world.script = in_turns([Call("refund", {"order": order}) for order in "abc"])

        def start() -> Coroutine[Any, Any, RunResult[Any]]:
            return world.run(tools=[self.gated(**self.driver.side_by_side())], run_id="orders")

        ids = {request["args"]["order"]: request["id"] for request in await die_while_waiting(world, start, 3)}
        await world.command("deny", ids["b"], "--reason", "Not that one.")
        await world.command("approve", ids["c"])
        resumed = asyncio.ensure_future(start())
        assert [request["id"] for request in await world.approvals()] == [ids["a"]]
        await asyncio.to_thread(world.wait_until, lambda: world.ran or resumed.done())
        await world.command("approve", ids["a"])
        await resumed
        assert [execution.args["order"] for execution in world.executions] == ["c", "a"]
        denied = [result.args["order"] for result in world.last.results if "Not that one." in result.text]
        assert (denied, len(world.provider.answered)) == (["b"], 2)

    async def test_sub_agents_call_is_approved_after_a_crash(self, world: World) -> None:
        """A sub-agent's call that was waiting at the crash runs once, and the parent gets that agent's answer"""

        def script(conversation: Conversation) -> Reply:
            if "You refund." not in conversation.instructions:
                return Reply(text="Done.") if conversation.results else Reply(calls=[self.driver.ask_specialist("Go.")])
            refund = Reply(calls=[Call("refund", {"order": "7"})])
            return Reply(text="The child's word.") if conversation.results else refund

        def start() -> Coroutine[Any, Any, RunResult[Any]]:
            agent = self.driver.with_sub_agent(tools=[], instructions="You refund.", its_tools=[self.gated()])
            return world.run_with({**agent, "run_id": "order-7"})

        world.script = script
        (request,) = await die_while_waiting(world, start)
        await world.command("approve", request["id"])
        await start()
        assert (world.ran, len(world.provider.answered)) == (["refund"], 4)
        assert "The child's word." in world.last.results[0].text

    @pytest.mark.parametrize("answer", [True, False], ids=["approved", "denied"])
    async def test_sdks_own_flags_use_the_same_gate(self, world: World, answer: bool) -> None:
        """The SDK's own approval flags, on MCP tools too, ask once and hold across a crash"""
        for number, route in enumerate(self.driver.approval_routes):
            approver, before = Approver(answer), len(world.ran)
            world.script = once("ship", {"order": "7"})
            with world.mcp_server() as server:
                for crash in (True, False):
                    async with self.driver.flagged(route, ship, server, approver) as agent:
                        keywords = {"approval_callback": approver, **agent, "run_id": f"run-{number}"}
                        if keywords["approval_callback"] is None:  # The driver has put the approver on the agent.
                            del keywords["approval_callback"]
                        run = world.run_with(keywords)
                        await (world.crash(world.steps + 1, run) if crash else run)
            assert ([args for _, args in approver.asked], world.ran[before:]) == ([{"order": "7"}], ["ship"] * answer)
            assert ("denied" in world.last.results[0].text) != answer, route
        assert self.driver.approval_routes


async def ship(order: str) -> str:
    """Ship an order."""
    return await _ledger.act_async("ship", order=order)
