import re
import subprocess
import sys
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import Failure, ScriptedProvider, clean_environment

ROOT = Path(__file__).parents[2]
SDKS = sorted(path.name for path in (ROOT / "packages").iterdir() if path.name != "core")


def demo(environment, *arguments):
    command = [sys.executable, ROOT / "tools/demo.py", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "sdk", [sdk if sdk == "openai" else pytest.param(sdk, marks=pytest.mark.exhaustive) for sdk in SDKS]
)
def test_killed_agent_repeats_nothing(sdk, tmp_path):
    done = demo(clean_environment(tmp_path), "--sdk", sdk)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "scripted" in done.stdout
    steps = re.findall(r"^  (live|replayed|killed)", done.stdout, re.MULTILINE)
    assert steps == ["live"] * 4 + ["killed"] + ["replayed"] * 4 + ["live"] * 3
    assert re.findall(r": +(\d+)$", done.stdout, re.MULTILINE) == ["4", "4", "1", "1"]


@pytest.mark.exhaustive
def test_killed_coding_agent_finishes_in_a_fresh_clone(tmp_path):
    done = demo(clean_environment(tmp_path), "--coding")
    assert done.returncode == 0, done.stdout + done.stderr
    steps = re.findall(r"^  (live|replayed|killed)", done.stdout, re.MULTILINE)
    assert steps == ["live"] * 6 + ["killed"] + ["replayed"] * 6 + ["live"] * 3
    assert "Multiply the price by the count\nAdd the shop\n" in done.stdout
    assert "-    return price + count\n+    return price * count\n" in done.stdout


def test_named_model_is_called_at_the_users_endpoint(tmp_path):
    with ScriptedProvider(lambda _: Failure(401, "That key is wrong.")) as provider:
        done = demo(clean_environment(tmp_path, provider.url), "--model", "gpt-of-mine")
    assert {exchange.conversation.model for exchange in provider.exchanges} == {"gpt-of-mine"}
    assert done.returncode == 1
    assert "That key is wrong." in done.stderr
