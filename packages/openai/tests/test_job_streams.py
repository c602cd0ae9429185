"""A job's streams on Chat Completions servers, whose clients take a broken stream for a whole one."""

import os

import agents
import openai
import pytest

from flyteplugins.agents.core.testing import Reply
from flyteplugins.agents.core.testing._provider import _chat
from flyteplugins.agents.core.testing._suite.jobs import check_stream_with_a_fault, in_job
from flyteplugins.agents.core.testing._suite.streaming import consume

each_fault = pytest.mark.parametrize("fault", ["ends_early", "ignores_stream"])


def chat(kind=agents.OpenAIChatCompletionsModel):
    return kind("gpt-4.1", openai.AsyncOpenAI())


class Subclass(agents.OpenAIChatCompletionsModel):
    __slots__ = ("count",)


class Wrapper(agents.Model):
    async def get_response(self, *args, **kwargs):
        return await chat().get_response(*args, **kwargs)

    def stream_response(self, *args, **kwargs):
        return chat().stream_response(*args, **kwargs)


@each_fault
async def test_job_takes_no_broken_stream(world, fault):
    await check_stream_with_a_fault(world, world.built() | {"model": chat()}, fault)


@pytest.mark.parametrize("model", [lambda: chat(Subclass), Wrapper], ids=["subclass", "wrapper"])
async def test_stream_that_cannot_be_checked_is_only_for_a_caller_who_asks(world, model):
    world.script = lambda _: Reply(text="Hello.")
    (in_a_job,) = await in_job(world, world.built() | {"model": model()})
    asked = await consume(world.stream(model=model()), [])
    assert (in_a_job.output, asked.output) == ("Hello.", "Hello.")
    assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == [False, True]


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
    config = agents.RunConfig(model=chat(), model_settings=agents.ModelSettings(include_usage=include_usage))
    (result,) = await in_job(world, world.built(run_config=config))
    assert (result.output, result.usage.total_tokens) == ("Hello.", 110)
    assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == streamed


async def test_stream_agent_asks_plainly_if_the_users_own_model_cannot_stream(world):
    for name, model in world.driver.plain_models("Hello.").items():
        result = await consume(world.stream(model=model, run_id=name), [])
        assert result.output == "Hello.", name
