import dataclasses
import re
import uuid

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import ClaudeSDKClient, _refusals, query
from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing import _ledger
from flyteplugins.agents.core.testing._suite.base import echo, once

REFUSED = {
    "Amazon Bedrock": {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}},
    "Google Vertex AI": {"settings": '{"env": {"CLAUDE_CODE_USE_VERTEX": "true"}}'},
    "Microsoft Foundry": {"env": {"CLAUDE_CODE_USE_FOUNDRY": "1"}},
    "resume='a title'": {"resume": "a title"},
    "--continue": {"extra_args": {"continue": None}},
    "background agent 'scout'": {"agents": {"scout": sdk.AgentDefinition("Scouts.", "Scout.", background=True)}},
    "`Monitor`": {"allowed_tools": ["Monitor"]},
    "Work in the background": {"env": {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "0"}},
    "--bare": {"allowed_tools": ["Bash"], "extra_args": {"bare": None}},
    "CLAUDE_CODE_SIMPLE": {"allowed_tools": ["Bash"], "env": {"CLAUDE_CODE_SIMPLE": "1"}},
}


@pytest.mark.parametrize("named", REFUSED)
async def test_what_cannot_be_recorded_is_refused_by_name(world, named):
    with pytest.raises(ConfigError, match=f"{named}.*durable=False"):
        await world.run(run_id="refused", **REFUSED[named])
    assert world.provider.exchanges == []


@pytest.mark.parametrize(
    ("named", "given"),
    [
        ("enable_file_checkpointing", {"enable_file_checkpointing": True}),
        ("SDK_FILE_CHECKPOINTING", {"env": {"CLAUDE_CODE_ENABLE_SDK_FILE_CHECKPOINTING": "1"}}),
    ],
)
async def test_program_that_means_to_rewind_files_is_refused_at_the_start(world, named, given):
    options = world.driver.options(**given)
    with pytest.raises(ConfigError, match=f"{named}.*rewind_files.*folder="):
        await ClaudeSDKClient(options, run_id="r").connect()
    with pytest.raises(ConfigError, match=f"{named}.*rewind_files.*folder="):
        await anext(query(prompt="Go.", options=options, run_id="r"))
    assert world.provider.exchanges == []


@pytest.mark.exhaustive
async def test_program_is_told_that_its_sub_agents_run_in_the_foreground(world, caplog):
    world.script, agents = echo, {"scout": sdk.AgentDefinition("Scouts.", "Scout.")}
    _refusals._warn_of_foreground_once.cache_clear()
    for run_id, env in (("silenced", {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}), ("warned", {})):
        async for _ in query(prompt="Go.", options=world.driver.options(agents=agents, env=env), run_id=run_id):
            pass
        assert ("waits for each sub-agent" in caplog.text) == (run_id == "warned")


async def test_refused_run_goes_ahead_without_recording(world):
    world.script = lambda asked: dataclasses.replace(echo(asked), cache_write_tokens=30, reasoning_tokens=4)
    first = await world.run("One.", durable=False)
    second = await world.run("Two.", durable=False, extra_args={"resume": first.native.session_id})
    assert world.last.prompts == ["One.", "Two."]
    assert (second.output, second.usage.requests) == (world.provider.answered[-1].reply.text, 1)
    third = await world.run("Three.", durable=False, extra_args={"session-id": str(uuid.uuid4())})
    for usage in (second.usage, third.usage):
        assert (usage.total_tokens, usage.cache_write_tokens, usage.reasoning_tokens) == (110, 30, 4)


async def test_snippets_get_only_what_the_cli_would_allow(world):
    world.script, served = echo, [world.driver.native_tool(func) for func in (_ledger.lookup, _ledger.reserve)]
    options = world.driver.options(served, disallowed_tools=["mcp__own__reserve"])
    await world.run_with({"options": options, "code_mode": True, "durable": False})
    assert re.findall(r"async def (\w+)", str(world.provider.exchanges[0].body["tools"])) == ["lookup"]
    with pytest.raises(ConfigError, match="code_mode= cannot be combined with can_use_tool"):
        await world.run(code_mode=True, can_use_tool=print, run_id="r")


@pytest.mark.exhaustive
async def test_default_tools_that_are_left_out_are_named(world, caplog):
    world.script = echo
    _refusals._warn_once.cache_clear()
    await world.run_with({"options": world.driver.options(tools=None), "run_id": "defaults"})
    assert ("Bash" in world.last.tools, "Workflow" in world.last.tools) == (True, False)
    assert re.search("cannot be recorded.*Workflow", caplog.text)


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [40_000, 120_000])
async def test_users_server_has_the_same_limits_as_under_the_bare_sdk(world, size):
    @sdk.tool("dump", "Dump. " * 1000, {})
    async def dump(_):
        return {"content": [{"type": "text", "text": "x" * size}]}

    def seen():
        return world.provider.answered[-1].body["tools"], world.last.results[0].text.count("xxxx")

    world.script = once("dump")
    async for _ in sdk.query(prompt="Go.", options=world.driver.options([dump])):
        pass
    expected = seen()
    await world.run_with({"options": world.driver.options([dump]), "run_id": "limits"}, "Go.")
    assert seen() == expected
