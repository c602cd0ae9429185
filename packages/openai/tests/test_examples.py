import json
import os
import runpy
from datetime import datetime
from pathlib import Path

from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.core.testing._suite.base import in_turns

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_reference_agent(world, capsys):
    def script(conversation):
        match [json.loads(result.text) for result in conversation.results]:
            case []:
                return Reply(calls=[Call("assemble", {"title": "Hello", "subtitle": "World", "note": None})])
            case [assembled]:
                return Reply(calls=[Call("passthrough", assembled), Call("wait")])
            case [_, passed, waited]:
                return Reply(text=f"{passed['message']} {waited}")

    world.script = script
    runpy.run_path(str(EXAMPLES / "reference_agent.py"), run_name="__main__")
    assert capsys.readouterr().out == "Hello — World [demo/e1] " * 2 + "{'cancelled': False}\n"


async def test_deployed_agent_runs_locally_too(world):
    os.environ["AGENTS_GIT"] = "https://example.com/agents@v1"
    settle = runpy.run_path(str(EXAMPLES / "deploy.py"))["settle"]
    world.script = in_turns([Call("find_broken_orders", {"day": "d"})], [Call("refund", {"order": "42", "amount": 59})])
    await world.in_task(lambda: settle(datetime(2026, 1, 2)))
    assert "2026-01-02" in world.last.prompts[0]
    assert world.last.results[1].text.startswith("Refunded 59.00 for order 42")
