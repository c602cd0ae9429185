"""Scenarios that are drawn from a seed."""

import pytest

from .._world import World
from .base import Scenarios, Worlds
from .seeded import callers, gates, pipelines, secrets, tools
from .seeded.four_ways import compare_four_ways

# Seed 128 calls an unknown tool while the tools change, which few agents do.
AGENT_SEEDS, DEPLOY_SEEDS = [*range(12), 128], range(4)


class Generated(Scenarios):
    """Generated agents and deploys"""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Give each scenario its seeds. A project can choose others, with a pytest option named `seeds`."""
        super().pytest_generate_tests(metafunc)
        if metafunc.function.__module__ == __name__:
            usual = AGENT_SEEDS if metafunc.function is Generated.test_generated_agent else DEPLOY_SEEDS
            metafunc.parametrize("seed", metafunc.config.getoption("seeds", None) or usual, indirect=True)

    @pytest.fixture
    def seed(self, request: pytest.FixtureRequest) -> int:
        if not self.driver.features:
            pytest.skip(f"{type(self.driver).__name__} has no `features`, so it does not build generated agents.")
        return int(request.param)

    async def test_generated_agent(self, worlds: Worlds, seed: int) -> None:
        """A random agent does what it does in the bare SDK: uncrashed, resumed after a crash, and replayed"""
        await compare_four_ways(worlds, seed)

    async def test_generated_gate_deploy(self, world: World, seed: int) -> None:
        """After a deploy changes a gate or a default, each decision stands and covers only what was shown"""
        await gates.check(world, seed)

    async def test_generated_tool_deploy(self, world: World, seed: int) -> None:
        """After a deploy removes, adds or changes a tool, the run goes on or says why not, and repeats nothing"""
        await tools.check(world, seed)

    async def test_generated_pipeline_deploy(self, world: World, seed: int) -> None:
        """A step that a deploy inserts in a pipeline is not skipped, and no other step repeats"""
        await pipelines.check(world, seed)

    async def test_generated_secret_deploy(self, world: World, seed: int) -> None:
        """A run resumes with a rotated secret, and the error for any other changed value names its key"""
        await secrets.check(world, seed)

    async def test_generated_callers(self, world: World, seed: int) -> None:
        """Callers who come in another order, or are skipped, never get each other's answers"""
        await callers.check(world, seed)
