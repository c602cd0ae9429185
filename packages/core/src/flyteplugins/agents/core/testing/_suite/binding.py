"""Parameters that the model does not supply, and calls that must not be repeated blindly."""

import asyncio
import json
import re
import threading
from pathlib import Path
from typing import Any

import flyte
import pytest
from flyte.io import File

from ... import ConfigError, Context, DriftError, ExecutionContext, OutcomeUnknownError, Param, reference
from .. import _ledger
from .._provider import Call, Conversation, Reply
from .._world import World
from .base import Scenarios, in_turns, once

env = flyte.TaskEnvironment("conformance_binding")
kinds = pytest.mark.parametrize("make", [lambda func: func, env.task], ids=["function", "task"])


async def pay(order: str, tenant: Context[str], limit: Param[float], context: ExecutionContext) -> str:
    """Pay for an order.

    Args:
        tenant: Whose account to charge.
    """
    return await _ledger.act_async("pay", order=order, tenant=tenant, limit=limit, key=context.idempotency_key)


class Binding(Scenarios):
    """Hidden parameters and interrupted calls"""

    def paying(self, target: Any = pay, **options: Any) -> dict[str, Any]:
        tools = [self.driver.adapter.tool(target, params={"limit": 100}, **options)]
        return {"tools": tools, "tool_context": {"tenant": "acme"}, "run_id": "order-7"}

    @kinds
    async def test_model_cannot_choose_the_tenant(self, world: World, make: Any) -> None:
        """`Param` and `Context` values are hidden from the model, which cannot override them"""
        world.script = in_turns([Call("pay", {"order": "7", "tenant": "evil"})], [Call("pay", {"order": "7"})])
        await world.in_task(lambda: world.run(**self.paying(make(pay))))
        (execution,) = world.executions
        assert (execution.args["tenant"], repr(execution.args["limit"])) == ("acme", "100.0")
        assert not re.search("tenant|Whose account|acme", json.dumps(world.provider.exchanges[0].body))
        assert list(world.last.tools["pay"]["properties"]) == ["order"]

    async def test_context_is_checked_before_the_model_is_called(self, world: World) -> None:
        """A missing or ill-typed `Context` value is an error before the first model call, and another is drift"""
        for context, problem in ((None, "needs `tenant`"), ({"tenant": 3}, "`tenant` in tool_context= does not fit")):
            with pytest.raises(ConfigError, match=problem):
                await world.run(**self.paying() | {"tool_context": context, "run_id": problem})
        assert world.provider.exchanges == []
        world.script = once("pay", {"order": "7"})
        await world.run(**self.paying())
        with pytest.raises(DriftError, match="tool_context"):
            await world.run(**self.paying() | {"tool_context": {"tenant": "other"}})

    @kinds
    async def test_reference_tools(self, world: World, make: Any) -> None:
        """The reference tools run, with a `TypedDict` result, an open `Task` and an `ExecutionContext`"""
        tool = self.driver.adapter.tool
        tools = [
            tool(make(reference.assemble), params={"tag": "x", "repeat": 2}),
            make(reference.passthrough),
            tool(make(reference.wait), params={"seconds": 0.02}),
        ]
        calls = [Call("assemble", {"title": "T", "subtitle": "S"}), Call("passthrough", {"any": [1]}), Call("wait")]
        world.script = in_turns(*([call] for call in calls))
        await world.in_task(lambda: world.run(tools=tools, tool_context={"element_id": "e1"}))
        assert [json.loads(result.text) for result in world.last.results] == [
            {"message": "T — S [x/e1] T — S [x/e1]"},
            {"any": [1]},
            {"cancelled": False},
        ]

    @kinds
    async def test_files_pass_by_reference(self, world: World, make: Any) -> None:
        """A file passes from tool to tool across a crash, and the model cannot name one that the run was not given"""
        (world.folder / "report.txt").write_text("the report")
        (secret := world.folder / "secret.txt").write_text("swordfish")

        async def export() -> File[Any]:
            """Export the report."""
            return File(path=str(world.folder / "report.txt"))

        async def read(file: File[Any]) -> str:
            """Read a file."""
            return await _ledger.act_async("read", text=await asyncio.to_thread(Path(file.path).read_text))

        def script(conversation: Conversation) -> Reply:
            if not (results := conversation.results):
                return Reply(calls=[Call("export")])
            files = [{"path": str(secret)}, json.loads(results[0].text)][len(results) - 1 :]
            return Reply(calls=[Call("read", {"file": files[0]})]) if files else Reply(text="Done.")

        world.script, tools = script, [make(export), make(read)]
        world.crash_at(1)
        await world.in_task(lambda: world.attempt(world.run(tools=tools)), retries=1)
        assert [execution.args for execution in world.executions] == [{"text": "the report"}]
        assert "unknown to this run" in world.last.results[1].text

    @kinds
    async def test_interrupted_call_runs_again_with_the_same_key(self, world: World, make: Any) -> None:
        """A call that acted and died runs again with the same idempotency key, and the next call has another"""
        world.script = in_turns(*[[Call("pay", {"order": "7"})]] * 2)
        world.crash_after("pay")
        await world.in_task(lambda: world.attempt(world.run(**self.paying(make(pay)))), retries=1)
        first, again, second = (execution.args["key"] for execution in world.executions)
        assert first == again != second

    @pytest.mark.parametrize("option", [["--result", '{"paid": true}'], ["--retry"]], ids=["result", "retry"])
    async def test_unsafe_call_stops_until_it_is_resolved(self, world: World, option: list[str]) -> None:
        """An interrupted call that is not retry-safe stops every retry, until an operator settles it"""
        world.script, keywords = once("pay", {"order": "7"}), self.paying(retry_safe=False)
        world.crash_after("pay")
        await world.crash(None, world.run(**keywords))
        for _ in range(2):
            with pytest.raises(OutcomeUnknownError, match=r"`pay` .* is not retry-safe") as stopped:
                await world.run(**keywords)
        assert (world.ran, len(world.provider.answered)) == (["pay"], 1)
        await world.command("resolve", re.findall(r"resolve (\w+)", str(stopped.value))[0], *option)
        await world.run(**keywords)
        assert len({execution.args["key"] for execution in world.executions}) == 1
        if option == ["--retry"]:
            assert world.ran == ["pay", "pay"]
        else:
            assert (world.ran, json.loads(world.last.results[0].text)) == (["pay"], {"paid": True})

    @kinds
    async def test_cancelling_the_run_reaches_the_tool(self, world: World, make: Any) -> None:
        """Cancelling a run cancels its tool's `ExecutionContext`, and that call's result is not recorded"""
        started, told = threading.Event(), threading.Event()

        def linger(context: ExecutionContext) -> str:
            """Wait to be cancelled."""
            context.on_cancel(told.set)
            started.set()
            return f"cancelled: {told.wait(60)}"

        async def cancel() -> None:
            running = asyncio.ensure_future(world.run(tools=[make(linger)]))
            await asyncio.to_thread(started.wait, 60)
            running.cancel()
            await asyncio.wait([running])

        world.script = once("linger")
        await world.in_task(cancel)
        assert (await asyncio.to_thread(told.wait, 30), world.recorded("outcome")) == (True, 0)
