"""A stored conversation is valid in any later request."""

import json
from unittest import mock

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.claude import _memory
from flyteplugins.agents.core.testing import Call, _ledger
from flyteplugins.agents.core.testing._suite.base import echo, in_turns


@pytest.mark.parametrize("stored_by", ["this version", pytest.param("0.1.0", marks=pytest.mark.exhaustive)])
async def test_memory_refers_to_no_tool_that_the_request_lacks(world, stored_by):
    options = world.driver.options(tools=["ToolSearch"], env={"ENABLE_TOOL_SEARCH": "true"})
    world.script = in_turns([Call("ToolSearch", {"query": "select:mcp__flyte__lookup", "max_results": 1})])
    # Version 0.1.0 stored references as they were.
    storing = (lambda messages, _: messages) if stored_by == "0.1.0" else _memory.without_references
    with mock.patch.object(_memory, "without_references", storing):
        await world.run_with({"options": options, "tools": [_ledger.lookup], "memory_key": "k", "run_id": "first"})
    assert '"tool_reference"' in json.dumps(world.provider.answered[-1].body)
    world.script = echo
    await world.run_with({"options": options, "memory_key": "k", "run_id": "second"})
    assert '"tool_reference"' not in json.dumps(world.provider.answered[-1].body)
    assert "mcp__flyte__lookup" in world.last.results[0].text


@pytest.mark.exhaustive
async def test_rejected_prompt_is_not_remembered(world):
    async def reject(*_):
        return {"decision": "block", "reason": "Off topic."}

    world.script = echo
    hooks = {"UserPromptSubmit": [sdk.HookMatcher(hooks=[reject])]}
    assert "Off topic." in (await world.run("One.", hooks=hooks, memory_key="k", run_id="one")).output
    await world.run("Two.", memory_key="k", run_id="two")
    assert world.last.prompts == ["Two."]
