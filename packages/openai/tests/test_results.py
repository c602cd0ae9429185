"""What a tool returns reaches the user's code as under the bare SDK, live and replayed."""

import datetime
import threading

import agents
import flyte
import pytest
from pydantic import BaseModel, Field, SecretStr

from flyteplugins.agents.core import UnstorableResultError, step
from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.openai import run_agent, tool

env = flyte.TaskEnvironment("openai_results")


class Quote(BaseModel):
    price: int = Field(serialization_alias="unitPrice")
    cost: int = Field(0, exclude=True)


class Offer(Quote):
    until: datetime.date


class Login(BaseModel):
    user: str
    token: SecretStr


OFFER = Offer(price=5, cost=3, until=datetime.date(2030, 1, 2))


def agent_with(world, make, result, **options):
    """An agent that calls `quote` once, and the list of that tool's executions."""
    ran = []

    async def quote() -> Quote:
        ran.append(True)
        return result

    world.script = lambda conversation: Reply(text="Done.") if conversation.results else Reply(calls=[Call("quote")])
    return agents.Agent(name="a", model="gpt-4.1", tools=[make(quote)], **options), ran


def output_of(result):
    return next(item.output for item in result.native.new_items if item.type == "tool_call_output_item")


def first_result(_, results):
    return agents.ToolsToFinalOutputResult(is_final_output=True, final_output=results[0].output)


async def test_sdk_tool_gives_the_model_and_the_user_what_the_bare_sdk_does(world):
    value = {"offers": [OFFER], "range": (1, 2), 1: b"\xff", "1": datetime.timedelta(1), "long": "x" * 200_001}
    agent, ran = agent_with(world, agents.function_tool, value)
    await agents.Runner.run(agent, "Quote.")
    shown = world.last.results[0].text
    await world.crash(3, world.run_with({"agent": agent, "run_id": "r"}))
    assert world.last.results[0].text == shown
    result = await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})
    assert world.last.results[0].text == shown
    assert (output_of(result), len(ran)) == (value, 2)


@pytest.mark.parametrize(
    ("make", "behavior"),
    [
        (agents.function_tool, first_result),
        (agents.function_tool, "stop_on_first_tool"),
        (tool, "stop_on_first_tool"),
        (lambda func: tool(env.task(func)), {"stop_at_tool_names": ["quote"]}),
    ],
    ids=["function", "sdk", "ours", "task"],
)
async def test_output_from_a_tool_keeps_its_class_and_every_field(world, make, behavior):
    agent, ran = agent_with(world, make, OFFER, tool_use_behavior=behavior, output_type=Quote)
    for _ in range(2):
        assert await world.in_task(lambda: run_agent("Quote.", agent=agent, run_id="r")) == OFFER
    assert len(ran) == 1


async def test_secret_is_not_stored_and_a_replay_that_reads_it_names_the_field(world, caplog):
    login = Login(user="ada", token="s3cret")
    agent, ran = agent_with(world, agents.function_tool, login, tool_use_behavior=first_result, output_type=Quote)
    assert await run_agent("Log in.", agent=agent, run_id="r") == login
    assert "`token` in the result of `quote` is a secret" in caplog.text
    replayed = await run_agent("Log in.", agent=agent, run_id="r")
    assert (replayed.user, len(ran), b"s3cret" in world.stored()) == ("ada", 1, False)
    with pytest.raises(UnstorableResultError, match="`token` in the result of `quote`"):
        "Bearer " + replayed.token.get_secret_value()


async def test_live_object_is_shown_as_it_first_was_and_an_iterator_is_not_consumed(world):
    rows = iter([1, 2])
    agent, ran = agent_with(world, agents.function_tool, {"lock": threading.Lock(), "rows": rows})
    await world.crash(1, world.run_with({"agent": agent, "run_id": "r"}))
    shown = world.last.results[0].text
    result = await world.run_with({"agent": agent, "run_id": "r"})
    assert (world.last.results[0].text, "_thread.lock" in shown, list(rows), len(ran)) == (shown, True, [1, 2], 1)
    with pytest.raises(UnstorableResultError, match="`lock` in the result of `quote`"):
        output_of(result)["lock"]


async def test_typed_output_of_an_agent_step_keeps_its_aliased_and_excluded_fields(world):
    world.script = lambda _: Reply(text='{"price": 5, "cost": 3}')
    pipeline = step(run_agent, "Quote.", model="gpt-4.1", output_type=Quote)
    assert [await pipeline.run(run_id="r") for _ in range(2)] == [{"output": Quote(price=5, cost=3)}] * 2
    assert len(world.provider.answered) == 1


async def test_result_that_python_cannot_print_reaches_the_model_as_json(world):
    agent, ran = agent_with(world, agents.function_tool, {"n": 10**5000})
    assert [await run_agent("Quote.", agent=agent, run_id="r") for _ in range(2)] == ["Done."] * 2
    assert ("1" + "0" * 5000 in world.last.results[0].text, len(ran)) == (True, 1)
