"""The generated scenarios themselves: how they report a difference, and what they ask of a driver."""

import runpy
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import Driver, World
from flyteplugins.agents.core.testing._suite.seeded.four_ways import compare_four_ways

pytest_plugins = ["pytester"]

Native = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))["LiteLlmChat"]


async def test_difference_from_the_bare_sdk_is_shown_with_the_seed_and_the_agent(tmp_path):
    class Different(Native):
        async def run_bare(self, prompt, keywords):
            return "Something else.", (await super().run_bare(prompt, keywords))[1]

    folders = (tmp_path / name for name in "abc")
    with pytest.raises(AssertionError, match=r"(?s)the bare SDK.*Something else.*seed 2:.*tool `lookup`.*Turn 1: "):
        await compare_four_ways(lambda: World(Different(), next(folders)), 2)


def test_driver_with_only_the_required_methods_skips_with_a_reason(pytester):
    pytester.makepyfile(f"""
        from flyteplugins.agents.core.testing import ConformanceSuite, Driver

        class TestOld(ConformanceSuite):
            driver = type("Old", (Driver,), dict.fromkeys({sorted(Driver.__abstractmethods__)}))()
    """)
    result = pytester.runpytest("-k", "test_generated_", "-rs")
    assert result.parseoutcomes()["skipped"] == 33
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*Old has no `features`*"])
