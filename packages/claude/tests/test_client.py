"""A client's `query` calls are one run."""

import asyncio
import contextlib
import re
import threading

import claude_agent_sdk as sdk
import pytest
import trio

from flyteplugins.agents.claude import ClaudeSDKClient, _inbox, query
from flyteplugins.agents.core import ConfigError, DriftError, Runs, ask_user
from flyteplugins.agents.core.testing import Call, Failure, Reply, World, _jobs, _ledger
from flyteplugins.agents.core.testing._suite.base import echo, once

exhaustive = pytest.mark.exhaustive
FOREGROUND = {"CLAUDE_CODE_MAX_RETRIES": "0", "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}


async def response(client):
    """The texts of the next response, and how it ended."""
    messages = [message async for message in client.receive_response()]
    answers = [block for one in messages if isinstance(one, sdk.AssistantMessage) for block in one.content]
    return [block.text for block in answers if isinstance(block, sdk.TextBlock)], messages[-1].terminal_reason


async def say(client, prompt):
    await client.query(prompt)
    return await response(client)


async def chat(client, *prompts):
    async with client:
        return [await say(client, prompt) for prompt in prompts]


def look_up_each(conversation):
    if conversation.turn == 1:
        return Reply(calls=[Call("lookup", {"order": conversation.prompts[-1][-6:]})])
    return echo(conversation)


async def four_ways(world, tmp_path, program, crashes):
    """Run `program(world, make_client)` bare, then with each crash and a restart, and then once more."""

    def seen(own):
        """What happened, less an answer that the provider went on with after it was interrupted."""
        wanted = [one for one in own.provider.answered if not one.reply.after_first_delta]
        return own.transcript() | {"requests": [own.driver.comparable(one.body)["messages"] for one in wanted]}

    expected = await program(world, sdk.ClaudeSDKClient), seen(world)
    for step in (None, *crashes):
        with World(world.driver, tmp_path / f"{step}-world") as own:

            def client(options):
                return ClaudeSDKClient(options, run_id="chat")

            if isinstance(step, str):  # Crash as the model is asked about this prompt.
                own.crash_when(lambda _, own=own, step=step: own.last.prompts[-1].endswith(step))
            if step:
                await own.crash(None if isinstance(step, str) else step, program(own, client))
            assert (await program(own, client), seen(own)) == expected, step
            assert (await Runs().get("chat")).status == "finished"
            if step in crashes[-1:]:
                assert (await program(own, client), seen(own)) == expected, step
    return expected[0]


@pytest.mark.parametrize("crashes", [[4], pytest.param([1, 2, 3, 5], marks=exhaustive)])
async def test_restarted_program_replays_the_prompts_that_were_answered(world, tmp_path, crashes):
    async def program(world, client):
        world.script = look_up_each
        return await chat(client(world.driver.options([world.driver.native_tool(_ledger.lookup)])), "One.", "Two.")

    await four_ways(world, tmp_path, program, crashes)


@pytest.mark.parametrize(
    "during", ["text", pytest.param("command", marks=exhaustive), pytest.param("tool", marks=exhaustive)]
)
async def test_interrupted_response_ends_in_the_same_place(world, tmp_path, during):
    async def program(world, client):
        started, released = world.folder / "started", threading.Event()

        def pause():
            with started.open("a") as file:
                file.write("x")
            released.wait(60)

        async def slow() -> str:
            """Take long."""
            await asyncio.to_thread(pause)
            return "Late."

        replies = {
            "text": Reply(text="One two three four five six", after_first_delta=pause),
            "command": Reply(calls=[Call("Bash", {"command": "printf x >> started; sleep 60"})]),
            "tool": Reply(calls=[Call("slow", {})]),
        }
        world.script = lambda asked: replies[during] if asked.prompts[-1] == "Count." else echo(asked)
        shell = {"tools": ["Bash"], "allowed_tools": ["Bash", "mcp__own"], "env": FOREGROUND, "cwd": world.folder}
        options = world.driver.options([world.driver.native_tool(slow)], include_partial_messages=True, **shell)
        try:
            async with client(options) as connected:
                said = [await say(connected, "Hello.")]
                await connected.query("Count.")
                async for message in connected.receive_messages():
                    if during != "text" or "text_delta" in str(message):
                        break
                await asyncio.to_thread(world.wait_until, started.exists)
                await connected.interrupt()
                return [*said, await response(connected), await say(connected, "Stop."), started.read_text()]
        finally:
            released.set()

    said = await four_ways(world, tmp_path, program, ["Stop."])
    assert said[1][1].startswith("aborted")


@exhaustive
@pytest.mark.parametrize("interrupts_again", [True, False])
async def test_replay_gives_an_interrupted_end_only_once_the_program_interrupts(world, monkeypatch, interrupts_again):
    started, events = world.folder / "started", []
    command = Reply(calls=[Call("Bash", {"command": "printf x >> started; sleep 60"})])
    world.script = lambda asked: command if asked.prompts[-1] == "Count." else echo(asked)
    options = world.driver.options(tools=["Bash"], allowed_tools=["Bash"], env=FOREGROUND, cwd=world.folder)

    async def program(when_to_interrupt):
        async def read():
            events.append((await response(client))[1])

        async with ClaudeSDKClient(options, run_id="chat") as client:
            await client.query("Count.")
            reading = asyncio.ensure_future(read())
            if when_to_interrupt:
                await asyncio.to_thread(world.wait_until, lambda: when_to_interrupt(client))
                events.append("interrupt")
                await client.interrupt()
            await reading
            return await say(client, "Stop.")

    first = await program(lambda _: started.exists())
    if interrupts_again:  # As late as can be: the CLI has already ended the replayed response.
        monkeypatch.setattr(_inbox, "_MARGIN_SECONDS", 3600)
    assert await program(interrupts_again and (lambda client: client._connection._prompts.is_idle)) == first
    assert events == ["interrupt", "aborted_tools", *["interrupt"] * interrupts_again, "aborted_tools"]
    assert (started.read_text(), len(world.provider.answered)) == ("x", 2)


@exhaustive
@pytest.mark.parametrize("has_call", [True, False])
async def test_prompt_that_comes_while_the_cli_works_keeps_its_place(world, tmp_path, has_call):
    async def program(world, client):
        sent, asked = threading.Event(), threading.Event()

        def script(conversation):
            if conversation.prompts == ["One."] and not conversation.results:
                asked.set()
                sent.wait(60)
                return look_up_each(conversation) if has_call else echo(conversation)
            return echo(conversation)

        world.script = script
        async with client(world.driver.options([world.driver.native_tool(_ledger.lookup)])) as connected:
            await connected.query("One.")
            await asyncio.to_thread(world.wait_until, lambda: asked.is_set() or world.steps)
            await connected.query("Two.")
            await connected.query("Three.")
            await connected.get_mcp_status()  # The CLI has read the prompts.
            sent.set()
            said = [await response(connected) for _ in range(1 if has_call else 2)]
            return [*said, await say(connected, "Four.")]

    await four_ways(world, tmp_path, program, [1, 2])


@exhaustive
async def test_failed_response_stands_once_the_program_has_gone_on(world, tmp_path):
    async def program(world, client):
        world.script = lambda asked: Failure(500) if asked.prompts[-1].strip() == "Two." else echo(asked)
        said = await chat(client(world.driver.options()), "One.", "Two.", "Three.", "Four.")
        return re.sub(r"127\.0\.0\.1:\d+", "", str(said))

    said = await four_ways(world, tmp_path, program, [2])
    assert "API Error: 500" in said


@exhaustive
async def test_failed_last_response_is_tried_again(world):
    world.script = lambda asked: Failure(500) if len(asked.prompts) == 2 else echo(asked)
    first = await chat(ClaudeSDKClient(world.driver.options(), run_id="chat"), "One.", "Two.")
    assert (await Runs().get("chat")).status == "failed"
    world.script = echo
    second = await chat(ClaudeSDKClient(world.driver.options(), run_id="chat"), "One.", "Two.")
    assert (second[0], second[1][1], len(world.provider.answered)) == (first[0], "completed", 2)


@exhaustive
async def test_blocked_prompt_does_not_block_the_next(world, tmp_path):
    async def check(event, *_):
        return {"decision": "block", "reason": "No."} if event["prompt"] == "Two." else {}

    async def program(world, client):
        world.script, hooks = echo, {"UserPromptSubmit": [sdk.HookMatcher(hooks=[check])]}
        return await chat(client(world.driver.options(hooks=hooks)), "One.", "Two.", "Three.", "Four.")

    await four_ways(world, tmp_path, program, [2])
    assert len(world.provider.answered) == 3


@exhaustive
async def test_denial_that_interrupts_ends_only_that_response(world, tmp_path):
    async def deny(*_):
        return sdk.PermissionResultDeny(message="No.", interrupt=True)

    async def program(world, client):
        world.script = lambda asked: look_up_each(asked) if asked.prompts[-1] == "One." else echo(asked)
        served = [world.driver.native_tool(_ledger.lookup)]
        return await chat(client(world.driver.options(served, allowed_tools=[], can_use_tool=deny)), "One.", "Two.")

    await four_ways(world, tmp_path, program, [1])


@exhaustive
async def test_totals_include_a_sub_agent_that_the_replay_skips(world, tmp_path, caplog):
    async def program(world, client):
        delegate = Reply(calls=[world.driver.ask_specialist("Go.")])
        world.script = lambda asked: delegate if (asked.prompts[-1], asked.turn) == ("One.", 1) else Reply(text="Done.")
        agents = {"specialist": sdk.AgentDefinition("Helps.", "Help.", tools=[], model="claude-haiku-4-5")}
        totals = []
        async with client(world.driver.options(tools=["Agent"], agents=agents, env=FOREGROUND)) as connected:
            for prompt in ("One.", "Two."):
                await connected.query(prompt)
                result = [message async for message in connected.receive_response()][-1]
                used = {name: (one["inputTokens"], one["contextWindow"]) for name, one in result.model_usage.items()}
                totals.append((round(result.total_cost_usd, 9), used))
        return totals

    totals = await four_ways(world, tmp_path, program, ["Two."])
    assert [tokens for tokens, _ in totals[1][1].values()] == [300, 100]
    assert "total_cost_usd" not in caplog.text


@exhaustive
async def test_program_is_told_when_the_totals_lack_a_sub_agent(world, caplog):
    delegate = Reply(calls=[world.driver.ask_specialist("Go.")])
    world.script = lambda asked: delegate if (asked.prompts[-1], asked.turn) == ("One.", 1) else Reply(text="Done.")
    agents = {"specialist": sdk.AgentDefinition("Helps.", "Help.", tools=[])}
    options = world.driver.options(tools=["Agent"], agents=agents, env=FOREGROUND)
    await world.crash(2, chat(ClaudeSDKClient(options, run_id="chat"), "One.", "Two."))
    await chat(ClaudeSDKClient(options, run_id="chat"), "One.", "Two.")
    assert (caplog.text.count("total_cost_usd"), len(world.provider.answered)) == (1, 4)


@exhaustive
async def test_commands_that_the_cli_answers_itself_may_come_first(world, tmp_path):
    async def program(world, client):
        world.script = echo
        said = await chat(client(world.driver.options()), "/context", "One.", "/context", "Two.")
        return [(texts[0].splitlines()[0], ending) for texts, ending in said]

    said = await four_ways(world, tmp_path, program, ["Two."])
    assert said[0][0] == said[2][0] == "## Context Usage"


async def test_another_prompt_never_gets_the_recorded_answer(world):
    world.script, options = echo, world.driver.options()
    first = await chat(ClaudeSDKClient(options, run_id="chat"), "One.", "Two.")
    with pytest.raises(DriftError, match="another prompt number 2"):
        await chat(ClaudeSDKClient(options, run_id="chat"), "One.", "Other.")
    redone = await chat(ClaudeSDKClient(options, run_id="chat", on_drift="rerun"), "One.", "Other.")
    assert (redone[0], redone[1][0][0][:6], len(world.provider.answered)) == (first[0], "Other.", 3)


@exhaustive
async def test_clients_in_a_task_are_told_apart_by_their_first_prompts(world):
    async def talk(*prompts):
        return {prompt: await chat(ClaudeSDKClient(world.driver.options()), prompt, "More.") for prompt in prompts}

    world.script = echo
    first = await world.in_task(lambda: talk("North.", "South."))
    assert (await world.in_task(lambda: talk("South.", "North.")), len(world.provider.answered)) == (first, 4)


@exhaustive
async def test_exception_in_the_program_leaves_the_run_unfinished(world):
    world.script, client = echo, ClaudeSDKClient(world.driver.options(), run_id="chat")
    with contextlib.suppress(KeyError):
        await client.connect()
        try:
            await say(client, "One.")
            raise KeyError
        finally:
            await client.disconnect()
    await chat(client, "One.", "Two.")
    assert len(world.provider.answered) == 2


async def test_job_is_suspended_between_two_prompts(world):
    async def body():
        async with ClaudeSDKClient(world.driver.options()) as client:
            await say(client, "One.")
            return (await say(client, await ask_user("What next?")))[0][0]

    world.script = echo
    await _jobs.start(body)
    await Runs().answer((await _jobs.suspended()).id, "Two.")
    assert ((await _jobs.finished())[:4], len(world.provider.answered)) == ("Two.", 2)


@exhaustive
async def test_can_use_tool_that_raises_denies_the_call_as_in_the_sdk(world, tmp_path):
    asked = []

    async def ask_terminal(name, *_):
        asked.append(name)
        raise EOFError("Nobody is there.")

    def options(world):
        world.script = look_up_each
        served = [world.driver.native_tool(_ledger.lookup)]
        return world.driver.options(served, allowed_tools=[], can_use_tool=ask_terminal)

    await four_ways(world, tmp_path, lambda world, client: chat(client(options(world)), "One."), [1])
    assert (len(asked), world.ran) == (3, [])  # Once in each of the three worlds, and never in a replay.
    with pytest.raises(EOFError):
        await chat(ClaudeSDKClient(options(world), run_id="waits", on_wait="suspend"), "Two.")


@exhaustive
async def test_only_a_client_that_is_not_durable_can_rewind_files(world):
    note = world.folder / "note.txt"
    world.script = once("Write", {"file_path": str(note), "content": "Draft."})
    writes = {"tools": ["Write"], "allowed_tools": ["Write"], "extra_args": {"replay-user-messages": None}}
    options = world.driver.options(enable_file_checkpointing=True, cwd=world.folder, **writes)
    with pytest.raises(ConfigError, match=r"enable_file_checkpointing.*folder="):
        await chat(ClaudeSDKClient(options, run_id="chat"), "Write.")
    assert world.provider.exchanges == []
    async with ClaudeSDKClient(options, durable=False) as client:
        await client.query("Write.")
        prompt, *_ = [one async for one in client.receive_response() if isinstance(one, sdk.UserMessage)]
        assert note.read_text() == "Draft."
        await client.rewind_files(prompt.uuid)
    assert not note.exists()


@exhaustive
async def test_control_methods_work_before_and_after_the_first_prompt(world):
    world.script, options = echo, world.driver.options([world.driver.native_tool(_ledger.lookup)])
    client = ClaudeSDKClient(options, run_id="chat")
    with pytest.raises(sdk.CLIConnectionError):
        await client.query("Too early.")
    async with client:
        assert (await client.get_server_info())["commands"]
        await client.interrupt()
        await client.set_model("claude-haiku-4-5")
        await say(client, "One.")
        assert await client.set_permission_mode("acceptEdits") == {"mode": "acceptEdits"}
        assert [server["name"] for server in (await client.get_mcp_status())["mcpServers"]] == ["own"]
        await client.set_model("claude-opus-5-5")
        await say(client, "Two.")
        for refused in (client.rewind_files, client.stop_task):
            with pytest.raises(ConfigError, match=refused.__name__):
                await refused("id")
    turns = [one.conversation.model for one in world.provider.answered if one.body.get("stream")]
    assert turns == ["claude-haiku-4-5", "claude-opus-5-5"]


async def test_missing_cli_is_reported_by_connect(world):
    with pytest.raises(sdk.CLINotFoundError):
        await ClaudeSDKClient(world.driver.options(cli_path=world.folder / "missing")).connect()


def test_every_method_of_the_sdks_client_is_ours():
    assert {name for name in vars(sdk.ClaudeSDKClient) if not name.startswith("_")} <= vars(ClaudeSDKClient).keys()


@exhaustive
def test_program_under_trio_is_durable_too(world):
    async def program():
        said = await chat(ClaudeSDKClient(world.driver.options(), run_id="chat"), "One.", "Two.")
        messages = [one async for one in query(prompt="Three.", options=world.driver.options(), run_id="r")]
        return said, messages[-1].result

    world.script = echo
    assert trio.run(program) == trio.run(program)
    assert len(world.provider.answered) == 3


@exhaustive
def test_reader_that_trio_keeps_cancelling_loses_no_message(world):
    async def program():
        async with ClaudeSDKClient(options, run_id="chat") as client:
            await client.query("One.")
            messages = []
            while not (messages and isinstance(messages[-1], sdk.ResultMessage)):
                with trio.move_on_after(0.002):
                    async for message in client.receive_response():
                        messages.append(message)
        return [one.event.get("delta", {}).get("text", "") for one in messages if isinstance(one, sdk.StreamEvent)]

    text, options = "word " * 200 + "end", world.driver.options(include_partial_messages=True)
    world.script = lambda _: Reply(text=text)
    assert "".join(trio.run(program)) == text


@exhaustive
@pytest.mark.parametrize("mode", ["w", "a"])
async def test_programs_writes_between_prompts_do_not_undo_the_agents_in_a_replay(world, mode):
    folder, edit = world.folder / "work", Reply(calls=[Call("Bash", {"command": "echo agent >> draft"})])
    folder.mkdir()
    world.script = lambda asked: edit if (asked.prompts[-1], asked.turn) == ("Two.", 1) else echo(asked)
    options = world.driver.options(tools=["Bash"], allowed_tools=["Bash"], env=FOREGROUND, cwd=folder)

    async def program():
        async with ClaudeSDKClient(options, run_id="chat", folder=folder) as client:
            await say(client, "One.")
            with (folder / "draft").open(mode) as draft:
                draft.write("program\n")
            await say(client, "Two.")
        return (folder / "draft").read_text().split()

    await world.crash(2, program())
    assert await program() == await program() == ["program", "agent"]
    assert len(world.provider.answered) == 3


@exhaustive
async def test_session_command_is_refused_only_if_the_cli_would_obey_it(world):
    world.script = echo
    said = await chat(ClaudeSDKClient(world.driver.options(verbatim_prompts=True), run_id="text"), "/new a", "/new b")
    assert [texts[0][:6] for texts, _ in said] == ["/new a", "/new b"]
    with pytest.raises(ConfigError, match="/new"):
        await chat(ClaudeSDKClient(world.driver.options(), run_id="command"), "One.", "/new b")


@exhaustive
async def test_client_goes_on_after_it_has_refused_a_session_command(world):
    world.script = echo
    async with ClaudeSDKClient(world.driver.options(), run_id="chat") as client:
        for prompt in ("One.", "Two."):
            with pytest.raises(ConfigError, match="/clear"):
                await client.query("/clear")
            await say(client, prompt)
    assert (world.last.prompts, (await Runs().get("chat")).status) == (["One.", "Two."], "finished")
