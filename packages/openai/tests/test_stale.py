import agents
import pytest

from flyteplugins.agents.core.testing._suite.stale import check_bound_thinking, check_expired_container


async def test_expired_container_is_left_out(world):
    await check_expired_container(world)


@pytest.mark.exhaustive
async def test_thinking_that_is_bound_to_another_history_is_left_out(world):
    from agents.extensions.models.litellm_model import LitellmModel

    config = agents.RunConfig(
        model=LitellmModel("anthropic/claude-sonnet-4-6"),
        model_settings=agents.ModelSettings(reasoning={"effort": "low"}),
    )
    await check_bound_thinking(world, run_config=config)
