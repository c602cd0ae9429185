"""The manual's deployment, without a backend. `tools/cluster/test_deployment.py` runs it with one."""

import os
import re
import runpy
from pathlib import Path

from flyteplugins.agents.core.testing import Call, World
from flyteplugins.agents.core.testing._suite.base import in_turns

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "packages/openai/examples/deploy.py"


async def test_deployed_agent_runs_locally_too(tmp_path):
    with World(None, tmp_path) as world:
        os.environ.update(AGENTS_GIT="https://example.com/agents@v1", FLYTE_AGENTS_STORE=str(tmp_path / "store"))
        support = runpy.run_path(str(EXAMPLE))["support"]
        world.script = in_turns([Call("refund", {"order": "42", "amount": 59})])
        await world.in_task(lambda: support("Order 42 is broken."))
        assert world.last.results[0].text.startswith("Refunded 59.00 for order 42")


def test_manual_quotes_the_example_exactly():
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/cluster.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    assert [block for block in blocks if block not in EXAMPLE.read_text()] == []
