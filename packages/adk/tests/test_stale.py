import pytest

from flyteplugins.agents.core.testing._suite.stale import check_bound_thinking


@pytest.mark.exhaustive
async def test_thinking_that_is_bound_to_another_history_is_left_out(worlds):
    with worlds("LiteLlmAnthropic") as world:
        await check_bound_thinking(world)
