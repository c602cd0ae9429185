"""A job's streams on Chat Completions servers, whose clients take a broken stream for a whole one."""

import os

import agents
import openai
import pytest

from flyteplugins.agents.core.testing import Reply
from flyteplugins.agents.core.testing._provider import _chat
from flyteplugins.agents.core.testing._suite.jobs import check_stream_with_a_fault, in_job

each_fault = pytest.mark.parametrize("fault", ["ends_early", "ignores_stream"])


class Counting(agents.OpenAIChatCompletionsModel):
    streams = 0

    def __init__(self):
        super().__init__("gpt-4.1", openai.AsyncOpenAI())

    def stream_response(self, *args, **kwargs):
        self.streams += 1
        return super().stream_response(*args, **kwargs)


@each_fault
async def test_job_takes_no_broken_stream(world, fault):
    model = Counting()
    await check_stream_with_a_fault(world, world.built() | {"model": model}, fault)
    assert model.streams == 1


@each_fault
@pytest.mark.exhaustive
async def test_job_takes_no_broken_stream_from_litellm(world, fault):
    from agents.extensions.models.litellm_model import LitellmModel

    model = LitellmModel("hosted_vllm/local", base_url=os.environ["OPENAI_BASE_URL"], api_key="dummy-key")
    await check_stream_with_a_fault(world, world.built() | {"model": model}, fault)


@pytest.mark.parametrize(
    ("include_usage", "sends_usage", "streamed"),
    [(None, True, [True]), (None, False, [True, False]), (False, True, [False])],
    ids=["in the stream", "the server leaves it out", "the user leaves it out"],
)
async def test_job_gets_its_usage(world, monkeypatch, include_usage, sends_usage, streamed):
    usage = _chat._usage
    monkeypatch.setattr(_chat, "_usage", lambda it: usage(it) if sends_usage or not world.last.streamed else None)
    world.script = lambda _: Reply(text="Hello.")
    config = agents.RunConfig(model=Counting(), model_settings=agents.ModelSettings(include_usage=include_usage))
    (result,) = await in_job(world, world.built(run_config=config))
    assert (result.output, result.usage.total_tokens) == ("Hello.", 110)
    assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == streamed
