"""An agent that a trigger wakes every day, and that remembers the last week. Deploy it with an `agents_image`."""

from datetime import datetime

import flyte

from flyteplugins.agents.core import Agent

env = flyte.TaskEnvironment("stock")


def count_stock() -> dict[str, int]:
    """How many of each product are left."""
    return {"kettle": 12, "toaster": 3}


agent = Agent(name="stock", instructions="Say what has changed since last time.", model="gpt-4.1", tools=[count_stock])


@env.task(retries=3, report=True, triggers=flyte.Trigger.daily("day"))
async def check(day: datetime) -> str:
    result = await agent.run.aio(f"It is {day:%Y-%m-%d}. Check the stock.", memory_key="stock", memory_window=7)
    return result.summary or result.error
