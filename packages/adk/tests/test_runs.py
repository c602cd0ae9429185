"""Models, outputs and `tool`."""

import base64

import pytest
from google.adk.agents import SequentialAgent
from google.adk.agents.run_config import RunConfig, ToolThreadPoolConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from flyteplugins.agents.adk import tool
from flyteplugins.agents.core import AgentError, ConfigError
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._suite.timeouts import cancel_and_retry
from flyteplugins.agents.core.testing._world import calling


def signatures(body):
    if "contents" in body:
        return [part.get("thoughtSignature") for part in body["contents"][1]["parts"]]
    (calls,) = (message["tool_calls"] for message in body["messages"] if message.get("tool_calls"))
    return [call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in calls]


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("driver", ["GeminiApi", pytest.param("LiteLlmChat", marks=pytest.mark.exhaustive)])
async def test_signature_on_the_first_of_two_calls_survives_a_crash(worlds, driver, streamed):
    async def run():
        if streamed:
            return [event async for event in world.stream(run_id="r")]
        return await world.run(run_id="r")

    both = Reply(calls=[Call("lookup", {"order": "1"}), Call("reserve", {"order": "2"})])
    with worlds(driver) as world:
        world.script = lambda c: Reply(text="Done.") if c.results else both
        await world.crash(3, run())
        await run()
    interrupted, resumed = (exchange.body for exchange in world.provider.exchanges[-2:])
    first, second = signatures(resumed)
    with pytest.raises(UnicodeDecodeError):
        base64.urlsafe_b64decode(first).decode()
    assert (second, resumed, world.provider.refused, world.steps) == (None, interrupted, [], 4)


async def test_blocked_answer_raises_and_is_asked_again(world):
    responses = [LlmResponse(content=types.ModelContent("Fine.")), LlmResponse(error_code="SAFETY")]

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            yield responses.pop()

    with pytest.raises(AgentError, match=r"gave no answer \(SAFETY\)"):
        await world.run(model=Model(model="mine"), run_id="r")
    assert [(await world.run(model=Model(model="mine"), run_id="r")).output for _ in range(2)] == ["Fine."] * 2


async def test_toolset_is_listed_once_and_closed(world):
    seen = []

    class Toolset(BaseToolset):
        async def get_tools(self, readonly_context=None):
            seen.append("list")
            return [FunctionTool(_ledger.lookup)]

        async def close(self):
            seen.append("close")

    world.script = calling("shop_lookup", "shop_lookup")
    await world.run(tools=[Toolset(tool_name_prefix="shop")], run_id="r")
    assert (seen, world.ran) == (["list", "close"], ["lookup"] * 2)


async def test_any_name_will_do(world):
    world.script = lambda _: Reply(text="Hello.")
    assert (await world.run(name="2nd line-support", run_id="r")).output == "Hello."


async def test_tool_works_under_adks_own_runner(world):
    world.script = calling("refund")
    made = tool(_ledger.refund, title="Refund", custom_metadata={"team": "billing"})
    await InMemoryRunner(world.driver.agent("a", tools=[made])).run_debug("Go.", quiet=True)
    assert isinstance(made, FunctionTool)
    assert (made.title, made.custom_metadata, world.ran) == ("Refund", {"team": "billing"}, ["refund"])


async def test_long_running_tool_that_gives_nothing_ends_the_run(world):
    async def lookup(order: str):
        await _ledger.act_async("lookup")

    for _ in range(2):
        session = (await world.run(tools=[tool(lookup, is_long_running=True)], run_id="r")).native
        assert session.events[-1].long_running_tool_ids
    assert world.steps == 2


@pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")
async def test_bad_arguments_say_what_to_do(world):
    with pytest.raises(ConfigError, match="Annotate it: ToolContext"):
        tool(lambda tool_context: None, name="bare")
    with pytest.raises(TypeError, match="require_confirmaton"):
        tool(_ledger.lookup, require_confirmaton=True)
    with pytest.raises(ConfigError, match="a tool already"):
        tool(FunctionTool(_ledger.lookup))
    with pytest.raises(ConfigError, match="SequentialAgent has no tools"):
        await world.run_with({"agent": SequentialAgent(name="line"), "tools": [_ledger.lookup]})
    with pytest.raises(ConfigError, match="not a str"):
        await world.run_with({"agent": "support"})


async def test_sync_tool_on_adks_thread_pool_outlasts_a_cancelled_run(world, caplog):
    config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig())
    assert await cancel_and_retry(world, caplog, world.driver.native_tool, run_config=config) == [False]
