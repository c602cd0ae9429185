"""The jobs of the cluster tests."""

import asyncio

import flyte
import shop

from flyteplugins.agents.core import ask_user, durable_step
from flyteplugins.agents.core.testing import _ledger

env = flyte.TaskEnvironment("jobs", image="unused")


@env.task(cache="auto")
async def ticket(tools: list[str], prompt: str = "Refund my order.") -> str:
    return await shop.agent(prompt, tools=[shop.TOOLS[name] for name in tools], tool_context={"tenant": "acme"})


@env.task
async def count(number: int) -> int:
    await _ledger.act_async("count", number=number)
    return number


@env.task
async def manage() -> str:
    """Calls tasks directly, and then waits, so that its code runs twice."""
    await durable_step("first", lambda: count(1))
    answer = await shop.delegate()
    return f"{answer} {await ask_user('Anything else?')}"


@env.task
async def with_bug(prompt: str) -> str:
    answer = await shop.agent(prompt, tools=[shop.TOOLS["lookup"]], tool_context={"tenant": "acme"})
    raise ValueError(f"A bug after {answer}")


@env.task
def twice(prompt: str = "Refund my order.") -> list[str]:
    """A sync job with a default, which calls one task twice alike."""
    return [asyncio.run(with_bug(prompt)) for _ in range(2)]


@env.task(cache="auto")
async def consult() -> str:
    """Have another agent do it."""
    return await shop.agent("Inner.", tools=[shop.TOOLS["lookup"], shop.TOOLS["gated"]])


@env.task
async def escalate() -> str:
    return await shop.agent("Outer.", tools=[consult])
