"""What a tool or an output function returns reaches the user's code as under the bare SDK, live and replayed."""

import datetime

import pytest
from pydantic import BaseModel, Field, SecretStr
from pydantic_ai import Agent, BinaryImage, TextOutput, Tool, ToolReturn

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core import tool as core_tool
from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.core.testing._suite.media import png
from flyteplugins.agents.pydanticai import FlyteDurability, run_agent, tool

MODEL = "openai:gpt-5"
IMAGE = BinaryImage(png(3), media_type="image/png")


class Quote(BaseModel):
    price: int = Field(serialization_alias="unitPrice")
    cost: int = Field(0, exclude=True)


class Offer(Quote):
    until: datetime.date


class Login(BaseModel):
    user: str
    token: SecretStr


OFFER = Offer(price=5, cost=3, until=datetime.date(2030, 1, 2))


def agent_with(world, make, result):
    """An agent whose tool `quote` returns `result()`, and the list of that tool's executions."""
    ran = []

    async def quote() -> ToolReturn:
        ran.append(True)
        return result()

    world.script = lambda conversation: Reply(text="Done.") if conversation.results else Reply(calls=[Call("quote")])
    return Agent(MODEL, name="a", tools=[make(quote)]), ran


def returned(result):
    part = result.all_messages()[2].parts[0]
    return part.content, part.metadata


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (Tool, {"offers": [OFFER], "range": (1, 2), 2: datetime.timedelta(1)}),
        (Tool, [OFFER, IMAGE]),
        (Tool, ToolReturn(OFFER, content=["Look:", IMAGE], metadata={"source": OFFER, "pages": {1}})),
        (tool, ToolReturn("Quoted.", metadata=OFFER)),
    ],
    ids=["plain", "with a file", "with metadata", "ours"],
)
async def test_result_and_metadata_are_those_of_the_bare_sdk(world, make, value):
    agent, ran = agent_with(world, make, lambda: value)
    bare = await agent_with(world, Tool, lambda: value)[0].run("Quote.")
    shown = world.last.results[0].text, world.last.media
    for _ in range(2):
        result = await world.run_with({"agent": agent, "run_id": "r", "on_drift": "raise"})
        assert returned(result.native) == returned(bare)
    assert ((world.last.results[0].text, world.last.media), len(ran)) == (shown, 1)


async def test_secret_in_metadata_is_not_stored_and_a_replay_that_reads_it_names_the_field(world):
    login = Login(user="ada", token="s3cret")
    agent, ran = agent_with(world, Tool, lambda: ToolReturn("Logged in.", metadata=login))
    live, replayed = [returned((await world.run_with({"agent": agent, "run_id": "r"})).native)[1] for _ in range(2)]
    assert (live, replayed.user, len(ran), b"s3cret" in world.stored()) == (login, "ada", 1, False)
    with pytest.raises(UnstorableResultError, match=r"`token` in the metadata of `quote`"):
        "Bearer " + replayed.token.get_secret_value()


async def test_metadata_that_no_model_reads_is_not_consumed(world):
    agent, _ = agent_with(world, Tool, lambda: ToolReturn("Quoted.", metadata={"rows": rows}))
    rows = iter([1, 2])
    result = await world.run_with({"agent": agent, "run_id": "r"})
    assert (returned(result.native)[1]["rows"] is rows, list(rows)) == (True, [1, 2])


async def test_tool_whose_result_raises_when_it_is_read_runs_once(world):
    def rows():
        yield 1
        raise ConnectionError("cursor closed")

    agent, ran = agent_with(world, Tool, rows)
    for _ in range(2):
        await world.run_with({"agent": agent, "run_id": "r"})
    assert ("cursor closed" in world.last.results[0].text, len(ran)) == (True, 1)


async def test_output_function_gives_back_its_class_and_every_field(world):
    ran = []

    def parse(text: str) -> list[Quote]:
        ran.append(text)
        return [OFFER]

    world.script = lambda _: Reply(text="Five.")
    agent = Agent(MODEL, name="a", output_type=TextOutput(parse))
    assert [await run_agent("Quote.", agent=agent, run_id="r") for _ in range(2)] == [[OFFER], [OFFER]]
    assert ran == ["Five."]


@pytest.mark.exhaustive
async def test_tool_that_is_run_again_gives_its_recorded_metadata(world, turns):
    loads = []

    def load() -> ToolReturn:
        loads.append(len(loads) + 1)
        return ToolReturn(f"Version {loads[-1]}.", metadata={"version": loads[-1]})

    turns("load")
    agent = Agent(MODEL, tools=[Tool(core_tool(load, on_replay="rerun"))], capabilities=[FlyteDurability(run_id="r")])
    for _ in range(2):
        (part,) = (await agent.run("Load it.")).all_messages()[2].parts
        assert (part.content, part.metadata) == ("Version 1.", {"version": 1})
    assert loads == [1, 2]
