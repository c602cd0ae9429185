"""What the native agent has in common with Flyte's, beyond the conformance suite."""

import asyncio
import dataclasses
import runpy
from datetime import datetime
from pathlib import Path

import flyte.ai.agents as flytes
import pytest

from flyteplugins.agents.core import Agent, AgentError, ConfigError
from flyteplugins.agents.core.testing import World
from flyteplugins.agents.core.testing._suite.base import echo


class Model:
    """Calls `add` twice, a turn each, and then answers."""

    def __init__(self):
        self.asked = []

    async def __call__(self, model, system, messages, tools):
        self.asked.append((model, system, messages, tools))
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if tools and len(results) < 2:
            call = {"id": f"c{len(results)}", "name": "add", "arguments": {"a": len(results), "b": 40}}
            return flytes.LLMMessage(content=None, tool_calls=[call])
        return flytes.LLMMessage(content=f"It is {results[-1:]}.")


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def test_constructor_is_flytes():
    ours, theirs = ({f.name: f.default for f in dataclasses.fields(kind) if f.init} for kind in (Agent, flytes.Agent))
    assert list(ours) == list(theirs)
    assert all(ours[name] == theirs[name] for name in ("name", "instructions", "model", "max_turns", "code_mode"))


def test_changing_the_import_changes_no_message(tmp_path):
    (skill := tmp_path / "skill.md").write_text("Show your work.")
    seen = []
    for kind in (flytes.Agent, Agent):
        agent = kind(call_llm=(model := Model()), skills=["Be exact.", skill], tools=[add])
        result = agent.run("Add.", [{"role": "user", "content": "Hello."}])
        assert all(text in model.asked[0][1] for text in ("helpful assistant", "Be exact.", "Show your work."))
        messages = [{key: part for key, part in m.items() if key != "tool_calls"} for m in model.asked[-1][2]]
        seen.append((result, messages, agent.tool_descriptions()))
    assert seen[0] == seen[1]
    assert isinstance(agent, flytes.AgentProtocol)


async def test_running_out_of_turns_keeps_the_work():
    model, store = Model(), flytes.MemoryStore(key="ann")
    result = await Agent(call_llm=model, tools=[add], max_turns=2).run.aio("Add.", store, run_id="r")
    assert (result.summary, result.attempts, len(result.memory.messages)) == ("", 2, 5)
    assert "max_turns=2" in result.error
    for _ in range(2):
        result = await Agent(call_llm=model, tools=[add]).run.aio("Add.", store, run_id="r", on_drift="raise")
        assert (result.summary, result.error, len(model.asked)) == ("It is ['41'].", "", 3)
        assert [message["role"] for message in store.messages] == ["user", *["assistant", "tool"] * 2, "assistant"]


async def test_store_keeps_its_own_rules():
    store = flytes.MemoryStore(key="ann", read_only_prefixes=("policy/",))

    async def add(a: int, b: int) -> str:
        """Write a note."""
        return (await store.write_text.aio(["notes/a", "policy/a"][a], "text")).path

    result = await Agent(call_llm=Model(), tools=[add]).run.aio("Write.", store, durable=False)
    assert "AccessDenied" in result.summary
    assert [event["path"] for event in await store.audit_tail()] == ["notes/a"]


async def test_model_call_of_a_call_handler_is_recorded():
    model, crashes = Model(), [AgentError("Crashed.")]

    async def handler(call_llm, tool_fn, **args):
        await call_llm(tool_fn.model, "Check this.", [{"role": "user", "content": str(args)}], None)
        if crashes:
            raise crashes.pop()
        return await tool_fn(**args)

    agent = Agent(call_llm=model, tools=[flytes.tool(add, call_handler=handler)])
    with pytest.raises(AgentError, match="Crashed"):
        await agent.run.aio("Add.", run_id="r")
    assert (await agent.run.aio("Add.", run_id="r")).summary == "It is ['41']."
    assert [system for _, system, *_ in model.asked].count("Check this.") == 2


@pytest.mark.parametrize("parallel", [True, False])
async def test_parallel_tool_calls(parallel):
    running, most = set(), []

    async def work(name: str) -> None:
        running.add(name)
        await asyncio.sleep(0.05)
        most.append(len(running))
        running.remove(name)

    async def call_llm(model, system, messages, tools):
        calls = [{"id": name, "name": "work", "arguments": {"name": name}} for name in "ab"]
        return flytes.LLMMessage(content="", tool_calls=calls if len(messages) == 1 else [])

    await Agent(call_llm=call_llm, tools=[work], parallel_tool_calls=parallel).run.aio("Go.", durable=False)
    assert max(most) == (2 if parallel else 1)


async def test_added_tool_is_flytes_type_and_names_are_unique():
    agent = Agent()
    assert await agent.add_tool(add, name="plus").execute({"a": 2}) == 3
    with pytest.raises(ValueError, match="Two tools are called `plus`"):
        agent.add_tool(add, name="plus")
    with pytest.raises(ConfigError, match="cannot be read"):
        await Agent(skills=[Path("missing.md")]).run.aio("Go.", durable=False)


async def test_woken_agent_remembers(tmp_path):
    with World(None, tmp_path / "world") as world:
        world.script, check = echo, runpy.run_path(str(Path(__file__).parents[1] / "examples/daily.py"))["check"]
        for day in (1, 2):
            await world.in_task(lambda day=day: check(datetime(2026, 1, day)))
        assert world.last.prompts == [f"It is 2026-01-0{day}. Check the stock." for day in (1, 2)]
