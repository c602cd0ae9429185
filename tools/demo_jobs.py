"""The jobs that `demo.py --ui` shows, with their tools and their scripted models."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from pydantic_ai import Agent, ModelMessage
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from flyteplugins.agents.core import ask_user
from flyteplugins.agents.core.testing import Call, Conversation, Reply
from flyteplugins.agents.pydanticai import run_agent, tool

MODEL = "openai:gpt-4.1"
SHOP = "def total(price, count):\n    return price + count\n"
TICKETS = 500
payment_sent = asyncio.Event()
mail_was_refused = asyncio.Event()


class Offer(BaseModel):
    percent: int = Field(ge=0, le=30, description="The discount on the next order.")
    send_by: Literal["mail", "text message"] = "mail"
    free_shipping: bool = False


async def look_up_order(order: str) -> dict[str, object]:
    """Get an order's items and total."""
    return {"order": order, "items": ["Glass teapot"], "total": 59.0, "email": "customer@example.com"}


async def refund(order: str, amount: float, reason: str) -> str:
    """Send an order's money back."""
    return f"Refunded {amount:.2f} for order {order}."


async def ask_for_offer(order: str) -> Offer:
    """Ask a manager what to offer the customer."""
    return await ask_user(f"Order {order} is nine days late. What do we offer the customer?", answer_type=Offer)


async def pay_invoice(invoice: str, amount: float) -> str:
    """Pay a supplier."""
    if not payment_sent.is_set():
        payment_sent.set()
        await asyncio.Event().wait()  # The bank does not answer before the first worker stops.
    return f"Paid {amount:.2f} for invoice {invoice}."


async def search(query: str) -> str:
    """Search the suppliers' catalogues."""
    return f"Three suppliers match {query!r}."


async def write_file(path: str, text: str) -> str:
    """Write a file in the shop's repository."""
    await asyncio.to_thread(Path("shop", path).write_text, text)
    return f"Wrote {path}."


async def tag_ticket(ticket: int, tag: str) -> str:
    """Put a ticket in a team's queue."""
    return f"Ticket {ticket} is tagged {tag}."


async def ask(name: str, request: str, tools: Sequence[Any], **keywords: Any) -> str:
    return str(await run_agent(request, name=name, instructions=name, model=MODEL, tools=tools, **keywords))


async def refunds(request: str) -> str:
    return await ask("refunds", request, [look_up_order, tool(refund, requires_approval=True)])


async def retention(request: str) -> str:
    return await ask("retention", request, [look_up_order, ask_for_offer])


async def payments(request: str) -> str:
    return await ask("payments", request, [tool(pay_invoice, retry_safe=False)])


async def shipping(request: str) -> str:
    reply = await ask("shipping", request, [look_up_order])
    if not mail_was_refused.is_set():  # Only once, so that a retry finishes the job.
        mail_was_refused.set()
        raise RuntimeError("The mail server refused the reply to the customer.")
    return reply


async def research(request: str) -> str:
    return await ask("research", request, [search])


async def coding(request: str) -> str:
    return await ask("coding", request, [write_file], folder="shop")


async def triage(request: str) -> str:
    agent = Agent(FunctionModel(stream_function=think_aloud, model_name="scripted"), name="triage", tools=[tag_ticket])
    return str(await run_agent(request, agent=agent, max_turns=TICKETS + 1))


async def think_aloud(messages: list[ModelMessage], _: object) -> AsyncIterator[str | dict[int, DeltaToolCall]]:
    """A model that writes a few words a second, so that there is text to watch for about an hour."""
    ticket = len(messages) // 2 + 1
    if ticket > TICKETS:
        yield "Every ticket is in a queue."
        return
    topic, tag = [
        ("a parcel that has not arrived", "shipping"),
        ("a card that was charged twice", "billing"),
        ("a teapot whose lid does not fit", "returns"),
    ][ticket % 3]
    text = f"Ticket {ticket} is about {topic}. Nobody has answered it yet, and the {tag} team can settle it in one"
    for word in f"{text} reply, so I will put it in their queue.".split():
        yield f"{word} "
        await asyncio.sleep(0.25)
    yield {1: DeltaToolCall("tag_ticket", json.dumps({"ticket": ticket, "tag": tag}))}


QUERIES = ("glass teapots", "borosilicate teapots", "teapots in bulk", "teapot shipping rates", "teapot warranties")
PLANS = {
    "refunds": [
        Call("look_up_order", {"order": "42"}),
        Call("refund", {"order": "42", "amount": 59.0, "reason": "The teapot arrived in pieces."}),
    ],
    "retention": [Call("look_up_order", {"order": "57"}), Call("ask_for_offer", {"order": "57"})],
    "payments": [Call("pay_invoice", {"invoice": "INV-2081", "amount": 1240.0})],
    "shipping": [Call("look_up_order", {"order": "63"})],
    "research": [Call("search", {"query": query}) for query in QUERIES],
    "coding": [
        Call("write_file", {"path": "shop.py", "text": SHOP.replace("+", "*")}),
        Call("write_file", {"path": "test_shop.py", "text": "from shop import total\n\nassert total(3, 2) == 6\n"}),
    ],
}


def script(conversation: Conversation) -> Reply:
    """Make the calls in an agent's plan, and then answer. An agent's instructions are just its name."""
    plan, results = PLANS[conversation.instructions.strip()], conversation.results
    if len(results) < len(plan):
        return Reply(calls=[plan[len(results)]])
    return Reply(text=f"I have finished. The last step said: {results[-1].text}")
