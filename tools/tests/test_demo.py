import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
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


@pytest.mark.exhaustive
def test_named_model_is_called_at_the_users_endpoint(tmp_path):
    with ScriptedProvider(lambda _: Failure(401, "That key is wrong.")) as provider:
        done = demo(clean_environment(tmp_path, provider.url), "--model", "gpt-of-mine")
    assert {exchange.conversation.model for exchange in provider.exchanges} == {"gpt-of-mine"}
    assert done.returncode == 1
    assert "That key is wrong." in done.stderr


def events(client, run_id):
    with client.stream("GET", f"/api/runs/{run_id}/events") as response:
        yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


@pytest.fixture
def console(tmp_path):
    """A client that has opened the link of `demo.py --ui`. The demo must then stop cleanly, and leave no files."""
    (scratch := tmp_path / "scratch").mkdir()
    command, environment = [sys.executable, ROOT / "tools/demo.py", "--ui"], clean_environment(tmp_path)
    environment["TMPDIR"] = str(scratch)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = httpx.URL(next(line.split()[1] for line in process.stdout if line.startswith("Open ")))
            with httpx.Client(base_url=f"http://{link.host}:{link.port}", timeout=60, trust_env=False) as client:
                assert client.get(link, follow_redirects=True).status_code == 200
                yield client
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not list(scratch.glob("agents-demo-*"))


def test_console_shows_seven_jobs_and_those_that_are_stuck_can_be_finished(console):
    assert next(event for event in events(console, "triage") if event["type"] == "text_delta")["data"]["text"]
    runs = {run["id"]: run for run in console.get("/api/runs").json()}
    assert {name: run["status"] for name, run in runs.items()} == {
        **dict.fromkeys(["refund-42", "late-57", "invoice-2081"], "waiting"),
        **dict.fromkeys(["parcel-63", "suppliers"], "failed"),
        "fix-total": "finished",
        "triage": "running",
    }
    assert runs["suppliers"]["error"] == "BudgetExceededError" != runs["parcel-63"]["error"]
    waits = {wait["kind"]: wait["id"] for wait in console.get("/api/waits").json()}
    assert waits.keys() == {"approval", "question", "outcome"}
    inbox, listing = console.get("/").text, console.get("/runs").text
    assert all(text in inbox for text in ("The teapot arrived in pieces.", "nine days late", "INV-2081"))
    assert all(name in listing for name in runs)
    assert "test_shop.py" in console.get("/run?id=fix-total").text

    for run_id, path, body in (
        ("refund-42", f"waits/{waits['approval']}/approve", {}),
        ("late-57", f"waits/{waits['question']}/answer", {"value": {"percent": 10}}),
        ("invoice-2081", f"waits/{waits['outcome']}/resolve", {"retry": True}),
        ("parcel-63", "runs/parcel-63/retry", {}),
        ("suppliers", "runs/suppliers/retry", {"budget": {"cost": 1}}),
    ):
        console.post(f"/api/{path}", json=body).raise_for_status()
        assert list(events(console, run_id))[-1]["type"] == "agent_end"
        assert console.get(f"/api/runs/{run_id}").json()["status"] == "finished"


@pytest.mark.parametrize("arguments", ["--ui --coding", "--ui --port=70000", "--port=8040"])
def test_console_options_that_do_not_fit_are_refused(arguments, tmp_path):
    done = demo(clean_environment(tmp_path), *arguments.split())
    assert (done.returncode, "demo.py: error: --" in done.stderr) == (2, True)
