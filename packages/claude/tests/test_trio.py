"""Programs that run under trio, and whose callbacks use it."""

import contextlib

import anyio
import claude_agent_sdk as sdk
import pytest
import trio
from mcp.server.mcpserver import MCPServer

from flyteplugins.agents.claude import ClaudeSDKClient, builtin, query, tool
from flyteplugins.agents.core import ConfigError, Runs, RunSuspended, ask_user, run_coro_sync
from flyteplugins.agents.core.testing import Call, Failure, Reply
from flyteplugins.agents.core.testing._suite.base import echo, once

exhaustive = pytest.mark.exhaustive


def served(body, name="refund"):
    async def handler(_):
        return {"content": [{"type": "text", "text": await body()}]}

    return sdk.tool(name, "Acts.", {})(handler)


async def answer(entry=query, prompt="Go.", **keywords):
    return [message async for message in entry(prompt=prompt, **keywords)][-1].result


async def prompts(*texts):
    with trio.fail_after(60):  # Only the task that entered this scope can leave it.
        for text in texts:
            await trio.lowlevel.checkpoint()
            yield {"type": "user", "message": {"role": "user", "content": text}, "parent_tool_use_id": None}


@exhaustive
@pytest.mark.parametrize("backend", [trio.run, lambda main: anyio.run(main, backend="trio")], ids=["trio", "anyio"])
def test_callbacks_run_under_trio_as_in_the_sdk_and_once_across_a_retry(world, backend):
    async def note(what):
        await trio.lowlevel.checkpoint()
        calls.append(what)
        return what

    async def hook(*_):
        return {"hookSpecificOutput": {"hookEventName": "PostToolUse", "additionalContext": await note("hook")}}

    async def can_use_tool(*_):
        await note("asked")
        return sdk.PermissionResultAllow()

    def program(**keywords):
        return backend(lambda: answer(prompt=prompts("Go."), options=options, **keywords))

    hooks, calls = {"PostToolUse": [sdk.HookMatcher(hooks=[hook])]}, []
    refund = served(lambda: note("refunded"))
    options = world.driver.options([refund], allowed_tools=[], hooks=hooks, can_use_tool=can_use_tool)
    world.script = script = once("refund")
    program(entry=sdk.query)
    expected, bare, calls = calls, world.last.results, []

    world.script = lambda asked: script(asked) if asked.turn == 1 else Failure(401)
    with pytest.raises(sdk.ResultError):
        program(run_id="r")
    world.script = script
    assert program(run_id="r") == program(run_id="r")
    assert (calls, world.last.results) == (expected, bare)
    assert (calls, len(world.provider.answered)) == (["asked", "refunded", "hook"], 4)


@exhaustive
def test_cancelled_program_cancels_its_tool_and_a_retry_runs_it_again(world):
    async def refund():
        events.append("started")
        if len(events) == 1:
            scope.cancel()
            try:
                await trio.sleep_forever()
            finally:
                events.append("cancelled")
        return "Refunded."

    async def cancelled():
        with scope:
            async with ClaudeSDKClient(options, run_id="r") as client:
                await chat(client)
        return list(events)

    async def chat(client):
        await client.query("Go.")
        return [message async for message in client.receive_response()]

    async def retry():
        async with ClaudeSDKClient(options, run_id="r") as client:
            await chat(client)

    events, scope, options = [], trio.CancelScope(), world.driver.options([served(refund)])
    world.script = once("refund")
    assert trio.run(cancelled) == ["started", "cancelled"]
    trio.run(retry)
    assert (events[2:], [result.text for result in world.last.results]) == (["started"], ["Refunded."])


@exhaustive
def test_our_keywords_take_trio_code_and_sync_tools(world):
    async def note(what):
        await trio.lowlevel.checkpoint()
        calls.append(what)
        return what

    async def needs_approval(_):
        return bool(await note("rule"))

    async def approve(*_):
        return bool(await note("approver"))

    def lookup() -> str:
        return "Found."

    def stock() -> str:
        return "In stock."

    async def nested():
        return await answer(prompt="Inner.", options=world.driver.options())

    calls, options = [], world.driver.options([tool(stock), served(nested, "delegate")])
    tools = [served(lambda: note("refunded")), lookup, builtin("mcp__own__stock", requires_approval=needs_approval)]
    turn = Reply(calls=[Call(name) for name in ("refund", "lookup", "stock", "delegate")])
    world.script = lambda asked: echo(asked) if asked.results or not asked.tools else turn
    trio.run(lambda: answer(options=options, tools=tools, approval_callback=approve, run_id="r"))
    *texts, inner = [result.text for result in world.last.results]
    assert (texts, inner[:6]) == (["refunded", "Found.", "In stock."], "Inner.")
    assert calls.count("approver") == 1


@exhaustive
def test_session_store_and_a_clients_stream_of_prompts_work_under_trio(world):
    class Store:
        async def append(self, key, entries):
            await trio.lowlevel.checkpoint()
            await kept.append(key, entries)

        async def load(self, key):
            await trio.lowlevel.checkpoint()
            return await kept.load(key)

    async def program():
        async with contextlib.AsyncExitStack() as stack:
            client = ClaudeSDKClient(world.driver.options(session_store=Store()), run_id="first")
            stack.push_async_callback(client.disconnect)
            await client.connect(prompts("One."))
            *_, result = [message async for message in client.receive_response()]
        resumed = world.driver.options(session_store=Store(), resume=result.session_id)
        await answer(prompt="Two.", options=resumed, run_id="second")

    kept, world.script = sdk.InMemorySessionStore(), echo
    trio.run(program)
    assert (world.last.prompts, kept.size) == (["One.", "Two."], 1)


@exhaustive
def test_trio_code_reaches_a_person_from_a_thread(world):
    async def refund():
        return await trio.to_thread.run_sync(run_coro_sync, ask_user("Why?"))

    world.script, options = once("refund"), world.driver.options([served(refund)])
    with pytest.raises(RunSuspended):
        trio.run(lambda: answer(options=options, run_id="r", on_wait="suspend"))
    [wait] = run_coro_sync(Runs().waits())
    run_coro_sync(Runs().answer(wait.id, "It broke."))
    trio.run(lambda: answer(options=options, run_id="r", on_wait="suspend"))
    assert (world.last.results[0].text, len(world.provider.answered)) == ("It broke.", 2)


@exhaustive
@pytest.mark.parametrize("asker", ["tool", "hook", "can_use_tool"])
def test_trio_code_that_awaits_our_asyncio_functions_stops_the_run(world, asker):
    async def ask(*_):
        return await ask_user("Why?")

    async def refund():
        refunds.append(await ask() if asker == "tool" else "unasked")

    guards = {
        "hook": {"hooks": {"PreToolUse": [sdk.HookMatcher(hooks=[ask])]}},
        "can_use_tool": {"can_use_tool": ask, "allowed_tools": []},
    }
    refunds, world.script = [], once("refund")
    with pytest.raises(ConfigError, match=r"Under trio.*run_coro_sync"):
        trio.run(lambda: answer(options=world.driver.options([served(refund)], **guards.get(asker, {})), run_id="r"))
    assert (refunds, len(world.provider.answered)) == ([], 1)
    assert run_coro_sync(Runs().get("r")).status != "finished"


def test_code_that_would_run_under_asyncio_is_refused_before_any_request(world):
    async def refund() -> str:
        return "Refunded."

    by_hand = {"type": "sdk", "name": "own", "instance": MCPServer("own")._lowlevel_server}
    with pytest.raises(ConfigError, match=r"Under trio.*server 'own'.*create_sdk_mcp_server"):
        trio.run(ClaudeSDKClient(world.driver.options(mcp_servers={"own": by_hand})).connect)
    for given in (refund, tool(refund)):
        with pytest.raises(ConfigError, match=r"Under trio.*`refund`"):
            trio.run(ClaudeSDKClient(world.driver.options(), tools=[given]).connect)
    assert world.provider.exchanges == []
