"""A job's streams on Chat Completions servers, whose clients take a broken stream for a whole one."""

import os

import pytest

from flyteplugins.agents.core.testing import Reply
from flyteplugins.agents.core.testing._suite.jobs import check_stream_with_a_fault, in_job
from flyteplugins.agents.core.testing._suite.streaming import consume

with_litellm = pytest.mark.exhaustive  # LiteLLM takes seconds to import.


@with_litellm
@pytest.mark.parametrize("fault", ["ends_early", "ignores_stream"])
async def test_job_takes_no_broken_stream_from_litellm(world, fault):
    from google.adk.models.lite_llm import LiteLlm

    model = LiteLlm("hosted_vllm/local", api_base=os.environ["OPENAI_BASE_URL"], api_key="dummy-key")
    await check_stream_with_a_fault(world, world.built() | {"model": model}, fault)


@with_litellm
async def test_subclass_of_litellm_keeps_its_state_and_gets_plain_requests(world):
    from google.adk.models.lite_llm import LiteLlm

    class Counting(LiteLlm):
        count: int = 0

        def generate_content_async(self, *args, **kwargs):
            self.count += 1
            return super().generate_content_async(*args, **kwargs)

    model, world.script = Counting("openai/gpt-4.1"), lambda _: Reply(text="Hello.")
    (result,) = await in_job(world, world.built() | {"model": model})
    assert (result.output, model.count, world.last.streamed) == ("Hello.", 1, False)


async def test_stream_agent_asks_plainly_if_the_users_own_model_cannot_stream(world):
    for name, model in world.driver.plain_models("Hello.").items():
        result = await consume(world.stream(model=model, run_id=name), [])
        assert result.output == "Hello.", name


@with_litellm
async def test_mock_response_is_a_whole_stream(world, caplog):
    from google.adk.models.lite_llm import LiteLlm

    (result,) = await in_job(world, world.built() | {"model": LiteLlm("openai/gpt-4.1", mock_response="Hello.")})
    assert (result.output, "no usable stream" in caplog.text) == ("Hello.", False)
