from flyteplugins.agents.core.testing._suite.stale import check_expired_container


async def test_expired_container_is_left_out(world):
    await check_expired_container(world)
