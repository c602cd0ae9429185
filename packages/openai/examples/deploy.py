"""A refund agent on a cluster: each tool has its own resources and secrets, and a trigger wakes the agent.

AGENTS_GIT=https://HOST/ORG/REPO@COMMIT flyte deploy deploy.py support
"""

import os
from datetime import datetime

import flyte

from flyteplugins.agents.core import ExecutionContext, agents_image
from flyteplugins.agents.openai import run_agent, tool

source = {"git": os.environ["AGENTS_GIT"]} if "AGENTS_GIT" in os.environ else {"wheels": "wheels"}
image = agents_image(flyte.Image.from_debian_base(), ["openai"], **source)

analysis = flyte.TaskEnvironment("analysis", image=image, resources=flyte.Resources(cpu=4, memory="8Gi"))
payments = flyte.TaskEnvironment("payments", image=image, secrets=flyte.Secret("payments", as_env_var="PAYMENTS_KEY"))
support = flyte.TaskEnvironment(
    "support", image=image, secrets=flyte.Secret("openai", as_env_var="OPENAI_API_KEY"), depends_on=[analysis, payments]
)


@analysis.task(retries=2)
async def find_broken_orders(day: str) -> dict[str, float]:
    """The totals of the orders that were reported broken on a day."""
    return {"42": 59.0}


@tool(requires_approval=lambda args: args["amount"] > 100)
@payments.task
async def refund(order: str, amount: float, call: ExecutionContext) -> str:
    """Send an order's money back."""
    # Call your payment provider here, with os.environ["PAYMENTS_KEY"] and this key.
    return f"Refunded {amount:.2f} for order {order}, under the key {call.idempotency_key}."


@support.task(retries=3, report=True, triggers=flyte.Trigger.daily("day"))
async def settle(day: datetime) -> str:
    return await run_agent(
        f"Refund the orders that arrived broken on {day:%Y-%m-%d}.", model="gpt-4.1", tools=[find_broken_orders, refund]
    )
