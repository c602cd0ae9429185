"""The pipeline in the docs, which has a step from each SDK, killed for real."""

import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import Call, Reply, World

EXAMPLE = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/pipelines.md").read_text(), re.DOTALL)[
    0
]
PROGRAM = f"""
import asyncio, gc
gc.disable()  # Four SDKs are imported much sooner without it.
from flyteplugins.agents.core.testing._ledger import lookup, refund

async def main():
{textwrap.indent(EXAMPLE, "    ")}
    print("STATE", state)

asyncio.run(main())
gc.freeze()
"""


def script(conversation):
    if conversation.results:
        return Reply(text=f"{conversation.wire} {conversation.nonce}")
    return Reply(calls=[Call(*conversation.tools, {"order": conversation.nonce})])


@pytest.mark.exhaustive
async def test_pipeline_killed_in_each_step_repeats_nothing(tmp_path):
    with World(None, tmp_path) as world:
        world.script = script
        for step in (2, 5, 8, 11):
            world.crash_at(step)
            status, printed = await world.process(sys.executable, "-c", PROGRAM)
            assert (status, world.steps) == (-signal.SIGKILL, step), printed
        status, printed = await world.process(sys.executable, "-c", PROGRAM)
        answered = world.provider.answered
        assert f"STATE {{'letter': '{answered[-1].reply.text}'}}" in printed
        assert "differs from its record" not in printed
        assert [exchange.conversation.wire for exchange in answered[::2]] == [
            "responses",
            "anthropic",
            "responses",
            "gemini",
        ]
        assert (len(answered), world.ran) == (8, ["lookup", "refund", "lookup", "lookup"])
