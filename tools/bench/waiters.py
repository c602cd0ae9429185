"""The jobs that the section `jobs` gives to its workers. Each prints when it reacts, by the machine's own clock."""

import asyncio
import os
import time
from typing import Any

from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import Agent, ask_user, durable_sleep, native, tool


def _say(event: str) -> None:
    print(event, os.getpid(), time.time(), flush=True)


async def refund() -> str:
    """Refund the order."""
    _say("refunded")
    return "Refunded."


async def _call_llm(model: str, system: str, messages: list[dict[str, Any]], tools: object) -> LLMMessage:
    if messages[-1]["role"] == "tool":
        return LLMMessage(content="Done.")
    return LLMMessage(content="", tool_calls=[{"id": "1", "name": "refund", "arguments": {}}])


async def approval() -> str:
    agent = Agent(name="desk", call_llm=_call_llm, tools=[tool(refund, requires_approval=True)])
    return str(await native.run_agent("Refund it.", agent=agent))


async def question() -> str:
    return await ask_user("Is it paid?")


async def sleep(seconds: float) -> None:
    await durable_sleep(seconds)
    _say("woke")


async def endless() -> None:
    _say("started")
    try:
        await asyncio.Event().wait()
    finally:
        _say("stopped")
