"""The job that `test_workers.py` gives to worker processes. What really happens is added to the file `ledger`."""

import asyncio
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import Agent, ask_user, native, tool


def note(name: str, what: str) -> None:
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{name} {what} {os.getpid()}\n")


def may_go(name: str) -> bool:
    return Path(f"{name}.go").exists()


async def pay(name: str) -> str:
    note(name, "pay")
    return "paid"


async def hold(name: str) -> str:
    note(name, "hold")
    try:
        while not may_go(name):  # noqa: ASYNC110 - another process makes the file
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(name, "cancelled")
        raise
    return "held"


def block(name: str) -> str:
    note(name, "block")
    while not may_go(name):
        time.sleep(0.02)
    return "blocked"


async def ask(name: str) -> str:
    return await ask_user(f"What about {name}?")


async def die(name: str) -> None:
    await asyncio.sleep(0.5)  # The jobs beside it get to their steps.
    note(name, "die")
    os.kill(os.getpid(), signal.SIGKILL)


TOOLS = [pay, hold, block, ask, die]
TOOLS += [tool(pay, name="refund", requires_approval=True), tool(hold, name="wire", retry_safe=False)]


async def support(name: str, calls: list[str], first: str = "") -> str:
    """The model makes these `calls`, one in each turn, and answers with their results.

    Before that, the job may `hold` or `die`, with no step recorded.
    """

    async def call_llm(model: str, system: str, messages: list[dict[str, str]], offered: object) -> LLMMessage:
        note(name, "turn")
        results = [message["content"] for message in messages if message["role"] == "tool"]
        due = [{"id": "c", "name": call, "arguments": {"name": name}} for call in calls[len(results) :][:1]]
        raw = SimpleNamespace(usage=SimpleNamespace(prompt_tokens=1000, completion_tokens=100))
        return LLMMessage(content="" if due else " ".join(results), tool_calls=due, raw=raw)

    if first:
        await (hold if first == "hold" else die)(name)
    agent = Agent(name="desk", model="gpt-4.1", call_llm=call_llm, tools=TOOLS)
    return str(await native.run_agent(name, agent=agent))
