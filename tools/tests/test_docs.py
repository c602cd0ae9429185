"""Every `python` block of the manual runs, against a scripted model that calls a tool once and then answers."""

import ast
import asyncio
import contextlib
import importlib
import inspect
import json
import re
import runpy
import signal
import sqlite3
import subprocess
import sys
import types
from pathlib import Path

import agents
import claude_agent_sdk
import google.adk
import pydantic_ai
import pytest

from flyteplugins.agents.core.testing import Call, Reply, World, _ledger

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("packages/*/README.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def script(conversation):
    if conversation.results or not conversation.tools:
        return Reply(text="Done.")
    name, schema = next(iter(conversation.tools.items()))
    values = {"order": "42", "amount": 500, "code": "await refund('42')", "command": "touch fixed"}
    return Reply(calls=[Call(name, {key: values[key] for key in schema["properties"] if key in values})])


async def refund(order: str, amount: float = 0) -> str:
    return await _ledger.refund(order)


def readers_own(page):
    """What an example takes the reader to have."""

    async def service(*arguments, **_):
        return str(arguments)

    own_agents = {
        "pydanticai": lambda: pydantic_ai.Agent("openai:gpt-4.1", tools=[refund]),
        "adk": lambda: google.adk.Agent(name="support", model="gemini-3.5-flash", tools=[refund]),
    }
    agent = own_agents.get(page.stem, lambda: agents.Agent("support", tools=[agents.function_tool(refund)]))()
    return {
        "refund": refund,
        "lookup": _ledger.lookup,
        "order": "42",
        "billing": types.SimpleNamespace(create_invoice=service),
        "my_options": claude_agent_sdk.ClaudeAgentOptions(model="claude-sonnet-4-6", tools=[]),
        **dict.fromkeys(["my_agent", "my_agent_or_app"], agent),
        **dict.fromkeys(["my_context", "my_deps"]),
    }


def recorded_outcomes(world):
    with contextlib.closing(sqlite3.connect(world.journal)) as journal:
        entries = [json.loads(body) for (body,) in journal.execute("SELECT body FROM entries")]
    return [entry for entry in entries if entry["kind"] == "outcome"]


async def approve_everything(world):
    while True:
        for request in await world.approvals():
            await world.command("approve", request["id"])
        await asyncio.sleep(0.1)


@pytest.mark.parametrize(
    ("page", "code"),
    [
        pytest.param(page, code, id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, code in enumerate(examples(page), 1)
    ],
)
async def test_example_runs(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with World(None, tmp_path) as world:
        world.script, handles_its_waits = script, "RunSuspended" in code
        has_main = "asyncio.run(main())" in code  # It is awaited here, which is much quicker than starting a process.
        if "__main__" in code and not has_main:
            (tmp_path / "example.py").write_text(code)
            status, printed = await world.process(sys.executable, "example.py")
            assert status == 0, printed
        else:
            program = compile(code + "await main()" * has_main, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            operator = asyncio.ensure_future(asyncio.sleep(0) if handles_its_waits else approve_everything(world))
            try:
                if inspect.iscoroutine(running := eval(program, readers_own(page) | {"__name__": "example"})):
                    await running
            finally:
                operator.cancel()
        results = [result.text for exchange in world.provider.answered for result in exchange.conversation.results]
        assert not [text for text in results if re.search("Error|Invalid|denied|did not run", text)]
        assert world.provider.refused == []
        if 'model="test"' in code and "tools=[" in code:  # That model sends no request, so the journal is the witness.
            outcomes = recorded_outcomes(world)
            assert outcomes or await world.approvals()
            assert not [outcome for outcome in outcomes if outcome["data"].get("failed")]
        else:
            assert results or not re.search(r"tools=\[\w.*run_id=", code) or await world.approvals()


async def test_readme_example_is_killed_resumed_and_reported(tmp_path):
    (tmp_path / "example.py").write_text(examples("README.md")[0])
    with World(None, tmp_path) as world:
        with subprocess.Popen([sys.executable, "example.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as first:  # noqa: ASYNC220
            assert first.stdout.readline().startswith("Refunding")
            world.wait_until(lambda: world.recorded("outcome"))
            first.kill()
        status, printed = await world.process(sys.executable, "example.py")
        assert (first.returncode, status, "Refunding" in printed, "Sending" in printed) == (
            -signal.SIGKILL,
            0,
            False,
            True,
        )
        await world.command("report", "order-41", "--output", str(tmp_path / "report.html"))
        assert "send_mail" in (tmp_path / "report.html").read_text()


def test_troubleshooting_covers_every_public_exception():
    modules = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    exported = {
        name: getattr(module, name)
        for module in map(importlib.import_module, modules)
        for name in getattr(module, "__all__", ())
    }
    errors = {name for name, value in exported.items() if inspect.isclass(value) and issubclass(value, BaseException)}
    errors.remove("Hangup")  # A test's script raises this to instruct the scripted provider. We never raise it.
    page = (ROOT / "docs/troubleshooting.md").read_text()
    explained = set(re.findall(r"^(?:#+|\|) `(\w+)`", page, re.MULTILINE))  # In a heading, or at the start of a row.
    assert {"ConfigError", "RunSuspended", "OutOfTurnsError"} <= errors
    assert errors - explained == set()


def test_support_table_is_current():
    table = runpy.run_path(str(ROOT / "tools/support_table.py"))
    assert table["PAGE"].read_text() == table["render"](), "Run: tools/uv run tools/support_table.py"


async def test_the_example_adapter_survives_a_crash_at_every_step(tmp_path):
    adapter = types.ModuleType("tiny")
    exec(examples("docs/adapters.md")[0], vars(adapter))
    driver = types.SimpleNamespace(adapter=adapter, model_names=["gpt-5"], built=lambda model: {"model": model})
    for step in range(9):
        with World(driver, tmp_path / str(step)) as world:
            await world.crash(step, world.run(run_id="order-42"))
            await world.run(run_id="order-42", on_drift="raise")
            assert (len(world.provider.answered), world.ran) == (5, ["lookup", "reserve", "refund", "notify"])
