"""The native agent with what real providers and MCP servers send."""

import os
import runpy
from pathlib import Path

import mcp.types
import pytest
from flyte.ai.agents import MCPServerSpec
from mcp.server import Server

from flyteplugins.agents.core.adapter import Call, mcp_functions
from flyteplugins.agents.core.testing import Failure, World, _jobs, _ledger
from flyteplugins.agents.core.testing._suite.decisions import check_tool_that_is_gone
from flyteplugins.agents.core.testing._suite.jobs import check_stream_with_a_fault
from flyteplugins.agents.core.testing._suite.stale import check_bound_thinking

DRIVERS = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))


async def test_thinking_that_is_bound_to_another_history_is_left_out(tmp_path):
    with World(DRIVERS["LiteLlmAnthropic"](), tmp_path) as world:
        await check_bound_thinking(world)


@pytest.mark.parametrize("structured", [None, {"pages": 2}])
async def test_mcp_resources_reach_the_model(structured):
    content = [
        {"type": "resource", "resource": {"uri": "file:///policy.md", "text": "Refunds take 14 days."}},
        {"type": "resource_link", "uri": "file:///terms.md", "name": "terms", "description": "The full terms."},
        {"type": "resource", "resource": {"uri": "file:///logo.png", "blob": "AAAA"}},
    ]

    async def list_tools(context, params):
        schema = {"type": "object"}
        tool = mcp.types.Tool(name="read", input_schema=schema, output_schema=structured and schema)
        return mcp.types.ListToolsResult(tools=[tool])

    async def call_tool(context, params):
        return mcp.types.CallToolResult(content=content, structured_content=structured)

    server = Server("files", on_list_tools=list_tools, on_call_tool=call_tool)
    async with mcp_functions(MCPServerSpec(name="files", url="http://127.0.0.1/unused"), server) as (read,):
        text = (await read.invoke(Call("1", "read", {}), None)).text
    expected = ["Refunds take 14 days.", "file:///terms.md", "The full terms.", "file:///logo.png"]
    assert [part for part in expected if part not in text] == []
    assert ("pages" in text, "AAAA" in text) == (bool(structured), False)


async def test_finished_call_replays_without_its_tool(tmp_path):
    with World(DRIVERS["LiteLlmAnthropic"](), tmp_path) as world:
        await check_tool_that_is_gone(world, lambda on: world.built(tools=[_ledger.lookup] * on + [_ledger.reserve]))


@pytest.mark.parametrize("fault", ["ends_early", "ignores_stream"])
@pytest.mark.parametrize("provider", ["hosted_vllm", "openrouter"])
async def test_job_takes_no_broken_stream_from_a_chat_server(tmp_path, provider, fault):
    with World(DRIVERS["LiteLlmChat"](), tmp_path) as world:
        prefix = provider.upper()
        os.environ.update({f"{prefix}_API_BASE": os.environ["OPENAI_BASE_URL"], f"{prefix}_API_KEY": "dummy-key"})
        await check_stream_with_a_fault(world, world.built(model=f"{provider}/local"), fault)


async def test_error_that_the_caller_is_handling_is_not_blamed_on_the_stream(tmp_path):
    with World(DRIVERS["LiteLlmChat"](), tmp_path) as world:
        world.script = lambda _: Failure(400)

        async def answer():
            try:
                return {}["not cached"]
            except KeyError:
                return await world.run()

        await _jobs.start(answer)
        await _jobs.worker().run_due()
        assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == [True]
