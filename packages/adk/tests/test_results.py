"""What a tool returns or puts in the state reaches the user's code as under the bare SDK, live and replayed."""

import datetime
import json

import pytest
from google.adk.runners import InMemoryRunner
from google.adk.tools import ToolContext
from pydantic import BaseModel, Field, SecretStr

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.testing import Call, Reply


class Quote(BaseModel):
    price: int = Field(serialization_alias="unitPrice")
    cost: int = Field(0, exclude=True)


class Offer(Quote):
    days: int


class Login(BaseModel):
    user: str
    token: SecretStr


OFFER = Offer(price=5, cost=3, days=7)


def agent_with(world, result):
    """An agent that calls `quote` once, that tool's executions, and what a callback saw after each call."""
    ran, seen = [], []

    async def quote(tool_context: ToolContext):
        ran.append(True)
        tool_context.state["quoted"] = result
        return result

    def after_tool(tool, args, tool_context, tool_response):
        seen.append((tool_response, tool_context.state["quoted"]))

    world.script = lambda conversation: Reply(text="Done.") if conversation.results else Reply(calls=[Call("quote")])
    return world.driver.agent("a", tools=[quote], after_tool_callback=after_tool), ran, seen


@pytest.mark.parametrize("value", [OFFER, {"offers": [OFFER], "range": (1, 2), "by_id": {7: "a"}, "$exact": 1}])
async def test_callbacks_and_the_model_get_what_they_do_under_the_bare_sdk(world, value):
    agent, ran, seen = agent_with(world, value)
    await InMemoryRunner(agent).run_debug("Quote.", quiet=True)
    shown = world.last.results[0].text
    await world.crash(3, world.run_with({"agent": agent, "run_id": "r"}))
    assert world.last.results[0].text == shown
    result = await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})
    assert (world.last.results[0].text, result.native.state["quoted"]) == (shown, value)
    assert (seen, len(ran)) == ([(value, value)] * 3, 2)


async def test_secret_is_not_stored_and_a_replay_that_reads_it_names_the_field(world):
    login = Login(user="ada", token="s3cret")
    agent, ran, seen = agent_with(world, login)
    for _ in range(2):
        await world.run_with({"agent": agent, "run_id": "r"})
    assert (seen[0], len(ran), b"s3cret" in world.stored()) == ((login, login), 1, False)
    for replayed, owner in zip(seen[1], ["the result of `quote`", "the state key 'quoted'"], strict=True):
        assert replayed.user == "ada"
        with pytest.raises(UnstorableResultError, match=f"`token` in {owner}"):
            "Bearer " + replayed.token.get_secret_value()


async def test_memory_keeps_the_types_of_the_state(world):
    agent, *_ = agent_with(world, OFFER)
    await world.run_with({"agent": agent, "run_id": "first", "memory_key": "ada"})
    world.script = lambda _: Reply(text="Hello.")
    result = await world.run_with({"agent": agent, "run_id": "second", "memory_key": "ada"})
    assert result.native.state["quoted"] == OFFER


async def test_result_that_the_bare_sdk_cannot_send_reaches_the_model_as_json(world):
    value = {"due": datetime.date(2030, 1, 2), "offer": OFFER}
    agent, ran, seen = agent_with(world, value)
    await world.crash(1, world.run_with({"agent": agent, "run_id": "r"}))
    await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})
    assert json.loads(world.last.results[0].text) == {"due": "2030-01-02", "offer": {"unitPrice": 5, "days": 7}}
    assert (seen, len(ran)) == ([(value, value)] * 2, 1)


async def test_keys_that_adk_refuses_reach_the_model_as_text(world, caplog):
    agent, ran, _ = agent_with(world, {1: "a", "1": "b"})
    for _ in range(2):
        await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})
    assert (json.loads(world.last.results[0].text), len(ran)) == ({"1 (int)": "a", "1": "b"}, 1)
    assert "only text for the keys of the result of 'quote'" in caplog.text
