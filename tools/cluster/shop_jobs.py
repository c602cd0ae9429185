"""The jobs of the cluster tests."""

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
