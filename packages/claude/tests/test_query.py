"""`query` yields what the SDK's does, in a retry too."""

import asyncio
import contextlib
import re

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import query, run_agent
from flyteplugins.agents.core import ConfigError, Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._suite.base import echo, in_turns

exhaustive = pytest.mark.exhaustive
FOREGROUND = {"CLAUDE_CODE_MAX_RETRIES": "0", "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}


def user(text):
    return {"type": "user", "message": {"role": "user", "content": text}, "parent_tool_use_id": None}


def gist(message):
    """What a message says, without ids and timings."""
    match message:
        case sdk.ResultMessage():
            return "result", message.subtype, message.result, message.num_turns, message.permission_denials
        case sdk.UserMessage(tool_use_result={"stdout": output}):
            return "output", output, message.content, message.parent_tool_use_id
        case sdk.UserMessage() | sdk.AssistantMessage():
            return re.sub(r"(agentId|duration_ms): \w+", "", str(message.content)), message.parent_tool_use_id
        case sdk.SystemMessage() if message.subtype != "thinking_tokens":
            return message.subtype
    return None


async def gists(messages):
    return [found async for message in messages if (found := gist(message))]


def delegating_work(world):
    def script(conversation):
        if "You specialise." in conversation.instructions:
            return in_turns([Call("Bash", {"command": "echo sub >> log; echo inner"})])(conversation)
        first = Call("Bash", {"command": "mkdir -p sub && cd sub && echo main >> log; echo outer"})
        return in_turns([first], [world.driver.ask_specialist("Go.")], [Call("lookup", {"order": "7"})])(conversation)

    world.script, agents = script, {"specialist": sdk.AgentDefinition("Helps.", "You specialise.", tools=["Bash"])}
    tools = {"tools": ["Agent", "Bash"], "allowed_tools": ["mcp__own", "Agent", "Bash"]}
    served = [world.driver.native_tool(_ledger.lookup)]
    return world.driver.options(served, agents=agents, cwd=world.folder, env=FOREGROUND, **tools)


@pytest.mark.parametrize("crash", [4, pytest.param(2, marks=exhaustive)])
async def test_retry_yields_the_bare_sdks_messages(world, crash):
    options, script = delegating_work(world), world.script
    world.script = lambda asked: Reply(calls=reply.calls) if (reply := script(asked)).calls else Reply(text="Done.")

    def plain(found):  # Less the provider's nonces and the ledger's counts.
        return re.sub(r"#\d|[0-9a-f]{12}|signature='[^']*'", "", str(found))

    bare = await gists(sdk.query(prompt="Go.", options=options))
    (world.folder / "sub/log").unlink()
    await world.crash(world.steps + crash, gists(query(prompt="Go.", options=options, run_id="r")))
    resumed = await gists(query(prompt="Go.", options=options, run_id="r"))
    assert plain(resumed) == plain(bare)
    assert await gists(query(prompt="Go.", options=options, run_id="r")) == resumed
    assert any(found[:2] == ("output", "outer") for found in resumed)
    assert sum(bool(found[-1]) for found in resumed if isinstance(found, tuple)) >= 3  # The sub-agent's messages.
    assert ((world.folder / "sub/log").read_text(), len(world.provider.answered)) == ("main\nsub\n", 12)


@exhaustive
async def test_partial_messages_add_up_to_the_same_answers(world):
    world.script = in_turns([Call("Bash", {"command": "mkdir -p sub && cd sub"})])
    shell = {"tools": ["Bash"], "allowed_tools": ["Bash"], "cwd": world.folder}
    options = world.driver.options(include_partial_messages=True, **shell)

    async def streamed():
        messages = query(prompt="Go.", options=options, run_id="r")
        deltas = [one.event.get("delta", {}) async for one in messages if isinstance(one, sdk.StreamEvent)]
        return "".join(delta.get("text") or delta.get("partial_json") or "" for delta in deltas)

    first = await streamed()
    assert first == '{"command": "mkdir -p sub && cd sub"}' + world.provider.answered[-1].reply.text
    assert (await streamed(), len(world.provider.answered)) == (first, 2)


@exhaustive
async def test_partial_messages_of_a_live_turn_are_the_providers_own_events(world):
    async def events(messages):
        events = [one.event async for one in messages if isinstance(one, sdk.StreamEvent)]
        # The provider's thinking is new each time.
        return [event for event in events if "delta" in event and not event["delta"].keys() & {"thinking", "signature"}]

    call = Reply(calls=[Call("lookup", {"order": "A long number, which comes in several pieces"})])
    world.script = lambda asked: Reply(text="Done.") if asked.results else call
    options = world.driver.options([world.driver.native_tool(_ledger.lookup)], include_partial_messages=True)
    expected = await events(sdk.query(prompt="Go.", options=options))
    assert sum("partial_json" in event["delta"] for event in expected) > 1
    assert await events(query(prompt="Go.", options=options, run_id="r")) == expected


async def test_run_has_finished_when_its_result_is_yielded(world):
    world.script = echo
    async for message in query(prompt="Go.", options=world.driver.options(), run_id="r"):
        if isinstance(message, sdk.ResultMessage):
            break
    run = await Runs().get("r")
    assert (run.status, run.output) == ("finished", message.result)


@exhaustive
async def test_iterator_that_is_closed_early_leaves_the_run_to_be_resumed(world):
    options = world.driver.options([world.driver.native_tool(_ledger.lookup)])
    world.script = in_turns([Call("lookup", {"order": "7"})])
    world.before_step = lambda _: world.steps == 2 and world.wait_until(closed.is_set)
    closed = asyncio.Event()
    async with contextlib.aclosing(query(prompt="Go.", options=options, run_id="r")) as messages:
        async for message in messages:
            if isinstance(message, sdk.UserMessage):
                break
    closed.set()
    assert (await Runs().get("r")).status != "finished"
    assert (await gists(query(prompt="Go.", options=options, run_id="r")))[-1][1] == "success"
    assert world.ran == ["lookup"]


@exhaustive
async def test_error_is_yielded_and_then_raised(world):
    options, seen = world.driver.options([world.driver.native_tool(_ledger.lookup)], max_turns=1), []

    async def read():
        async for message in query(prompt="Go.", options=options, run_id="r"):
            seen.append(message)

    with pytest.raises(sdk.ResultError, match="maximum number of turns"):
        await read()
    assert seen[-1].subtype == "error_max_turns"


@exhaustive
async def test_stream_of_prompts_may_wait_for_each_answer(world):
    async def talk():
        answers = asyncio.Queue()

        async def prompts():
            yield user("One.")
            yield user(f"You said {await answers.get()}")

        async for message in query(prompt=prompts(), options=world.driver.options(), run_id="r"):
            if isinstance(message, sdk.ResultMessage):
                answers.put_nowait(message.result)
        return await answers.get()

    world.script = echo
    await world.crash(1, talk())
    answer = await talk()
    first, second = (exchange.reply.text for exchange in world.provider.answered)
    assert (answer, world.last.prompts[-1], (await Runs().get("r")).status) == (second, f"You said {first}", "finished")


@pytest.mark.parametrize(
    "second", ["waits", pytest.param("joins", marks=exhaustive), pytest.param("is blocked", marks=exhaustive)]
)
async def test_stream_that_has_ended_is_answered_in_full(world, second):
    async def check(event, *_):
        return {"decision": "block", "reason": "No."} if (event["prompt"], second) == ("Two.", "is blocked") else {}

    async def prompts():
        yield user("One.")
        yield user("Two.")

    def script(asked):
        has_call = not asked.results and (second != "waits" or asked.prompts[-1] == "Two.")
        return Reply(calls=[Call("lookup", {"order": "7"})]) if has_call else Reply(text="Done.")

    async def results():
        messages = query(prompt=prompts(), options=options, run_id="r")
        return [one.result async for one in messages if isinstance(one, sdk.ResultMessage)]

    world.script, hooks = script, {"UserPromptSubmit": [sdk.HookMatcher(hooks=[check])]}
    options = world.driver.options([world.driver.native_tool(_ledger.lookup)], hooks=hooks)
    first = await results()
    assert (first.count("Done."), await results()) == (2 if second == "waits" else 1, first)
    assert (world.ran, (await Runs().get("r")).status) == (["lookup"], "finished")


@exhaustive
async def test_run_agent_takes_a_stream_and_raises_its_error(world):
    async def prompts(fails):
        yield user("One.")
        if fails:
            raise OSError("The queue is down.")
        yield user("Two.")

    world.script, keywords = echo, {"options": world.driver.options(), "run_id": "r"}
    with pytest.raises(OSError, match="queue"):
        await run_agent(prompts(True), **keywords)
    assert ((await run_agent(prompts(False), **keywords))[:4], len(world.provider.answered)) == ("Two.", 2)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"transport": object()}, "transport="), ({"model": "x"}, "'model'"), ({"prompt": "/clear"}, "/clear")],
)
async def test_what_query_cannot_do_is_refused_by_name(world, keywords, error):
    with pytest.raises((ConfigError, TypeError), match=error):
        await gists(query(**{"prompt": "Go.", "run_id": "r"} | keywords))
    assert world.provider.exchanges == []
