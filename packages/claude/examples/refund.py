"""A refund agent. Kill it at any moment and type the same command again: it goes on where it stopped.

flyte run --local --name order-42 refund.py support --request "Order 42 arrived broken."
"""

import logging

import flyte

from flyteplugins.agents.claude import run_agent

env = flyte.TaskEnvironment("support")

# One line for each step, saying whether it is live or replayed.
steps = logging.getLogger("flyteplugins.agents")
steps.setLevel(logging.INFO)
steps.addHandler(logging.StreamHandler())
steps.propagate = False


def book(line: str) -> None:
    with open("ledger.txt", "a") as ledger:
        print(line, file=ledger)


def look_up_order(order: str) -> dict[str, object]:
    """Get an order's total and its customer's address."""
    return {"order": order, "total": 59.0, "email": "customer@example.com"}


@env.task
async def refund(order: str, amount: float) -> str:
    """Send an order's money back."""
    book(f"refund {order} {amount:.2f}")
    return f"Refunded {amount:.2f} for order {order}."


@env.task
async def send_mail(to: str, text: str) -> str:
    """Write to a customer."""
    book(f"mail {to}")
    return "Sent."


@env.task(retries=3, report=True)
async def support(request: str, model: str = "claude-sonnet-4-6") -> str:
    return await run_agent(
        request,
        model=model,
        instructions="Look up the order, refund it in full, and then tell the customer by mail.",
        tools=[look_up_order, refund, send_mail],
    )
