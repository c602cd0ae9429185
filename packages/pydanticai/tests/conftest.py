import runpy
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import Call, Reply, World

Responses = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))["Responses"]


@pytest.fixture
def world(tmp_path):
    with World(Responses(), tmp_path / "world") as world:
        yield world


@pytest.fixture
def turns(world):
    """Has the model make these calls, a list or one call a turn, and then answer."""

    def set_script(*steps):
        steps = [step if isinstance(step, list) else [Call(step) if isinstance(step, str) else step] for step in steps]

        def script(conversation):
            if conversation.turn <= len(steps):
                return Reply(calls=steps[conversation.turn - 1])
            return Reply(text=f"Done, reference {conversation.nonce}.")

        world.script = script

    return set_script
