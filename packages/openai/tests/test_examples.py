import json
import runpy
from pathlib import Path

from flyteplugins.agents.core.testing import Call, Reply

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
