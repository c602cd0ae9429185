"""What the adapter relies on in the bundled CLI. A failure here says which of `_cli.py`'s facts an upgrade broke."""

import re
import subprocess
import sys

import claude_agent_sdk as sdk

from flyteplugins.agents.claude import _cli
from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.core.testing._suite.base import once


async def bare_query(options):
    return [message async for message in sdk.query(prompt="Refund my order.", options=options)]


async def test_requests_name_their_session_agent_and_purpose(world):
    def script(conversation):
        if "You specialise." in conversation.instructions or conversation.results:
            return Reply(text="Done.")
        return Reply(calls=[world.driver.ask_specialist("Help.")])

    world.script = script
    options = world.driver.with_sub_agent(tools=[], instructions="You specialise.", its_tools=[])["options"]
    options.env = {**options.env, **_cli.HINTS, "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
    messages = await bare_query(options)
    (started,) = [message for message in messages if isinstance(message, sdk.TaskStartedMessage)]
    headers = [exchange.headers for exchange in world.provider.exchanges]
    assert {sent[_cli.SESSION_HEADER] for sent in headers} == {messages[-1].session_id}
    assert [sent[_cli.PURPOSE_HEADER] for sent in headers] == ["main", "subagent", "main"]
    assert [sent.get(_cli.AGENT_HEADER) for sent in headers] == [None, started.task_id, None]


async def test_call_to_an_in_process_server_carries_its_id(world):
    seen = []

    async def note(ctx, call_next):
        if ctx.method == "tools/call":
            seen.append(ctx.params["_meta"][_cli.CALL_ID])
        return await call_next(ctx)

    async def ping() -> str:
        """Answer."""
        return "pong"

    options = world.driver.options([world.driver.native_tool(ping)])
    options.mcp_servers["own"]["instance"].middleware.insert(0, note)
    world.script = once("ping")
    await bare_query(options)
    assert seen == [f"toolu_{world.provider.exchanges[0].conversation.nonce}_0"]


async def test_reminders_come_off_a_result_and_go_back_on(world):
    (note := world.folder / "sub/note.txt").parent.mkdir()
    note.write_text("draft\n")
    note.with_name("CLAUDE.md").write_text("Always mention the albatross.")
    world.script = once("Read", {"file_path": str(note)})
    await bare_query(
        world.driver.options(tools=["Read"], allowed_tools=["Read"], cwd=world.folder, setting_sources=["project"])
    )
    (result,) = world.provider.exchanges[-1].body["messages"][-1]["content"]
    own, reminders = _cli.split_reminders(result["content"])
    assert "draft" in str(own)
    assert "albatross" in str(reminders)
    assert "albatross" not in str(own)
    assert _cli.with_reminders(own, reminders) == result["content"]


async def test_tools_that_are_known_by_name_exist(world):
    world.script = lambda _: Reply(text="Done.")
    wanted = [*_cli.MODEL_CALLING_TOOLS, "Read", "Skill"]
    await bare_query(world.driver.options(tools=wanted))
    assert sorted(world.last.tools) == sorted(wanted)


async def test_structured_output_is_a_tool_call(world):
    world.script = lambda _: Reply(calls=[Call(_cli.OUTPUT_TOOL, {"total": 3})])
    schema = {"type": "object", "properties": {"total": {"type": "integer"}}}
    messages = await bare_query(world.driver.options(output_format={"type": "json_schema", "schema": schema}))
    assert messages[-1].structured_output == {"total": 3}


def test_sdk_without_a_private_name_fails_at_import(world):
    code = (
        "from claude_agent_sdk._internal import permissions\n"
        "del permissions.configure_can_use_tool\n"
        "import flyteplugins.agents.claude"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    error = ended.stdout + ended.stderr  # Flyte's exception hook prints the message to standard output.
    assert ended.returncode == 1
    assert re.search(r"ImportError: .*configure_can_use_tool.*pip install .claude-agent-sdk", error)
