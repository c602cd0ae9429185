import runpy
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import World

Claude = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))["Claude"]


@pytest.fixture
def world(tmp_path):
    with World(Claude(), tmp_path / "world") as world:
        yield world
