"""A job's streams on Chat Completions, which the conformance suite's drivers do not use."""

import pytest

from flyteplugins.agents.core import Runs, Worker
from flyteplugins.agents.core.testing import Reply, World
from flyteplugins.agents.pydanticai import run_agent

TEXT = "Send the money only if the order was broken."


async def advise() -> str:
    return await run_agent("Go.", model="openai-chat:gpt-4.1")


@pytest.mark.parametrize(
    ("fault", "streamed"),
    [({}, [True]), ({"ends_early": True}, [True, False]), ({"ignores_stream": True}, [True, False])],
    ids=["whole", "ends early", "is no stream"],
)
async def test_job_gets_the_whole_answer(tmp_path, fault, streamed):
    with World(None, tmp_path) as world:
        world.script = lambda _: Reply(text=TEXT, **fault)
        await Runs().start(advise, {}, run_id="advice")
        await Worker([advise]).run_due()
        assert (await Runs().get("advice")).output == TEXT
        assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == streamed
