"""The programs that wrote the `*-cases.zip` archives. They have to stay the same programs: add, and change nothing.

Each program is interrupted half way when an archive is written. A test runs it again to resume it.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import pydantic

from flyteplugins.agents.core import Context, ExecutionContext, S, fan_out, step, tool
from flyteplugins.agents.core.testing import Call, Conversation, Reply, World

_CALLS = {
    "Help me.": [Call("delegate")],
    "Look it up.": [Call("lookup")],
    "Pay them.": [Call("pay", {"order": order}) for order in ("open", "approved", "denied")],
    "Ship it.": [Call("ship", {"order": "42"})],
}


def script(conversation: Conversation) -> Reply:
    """Make the prompt's calls, and then answer with their results."""
    if not conversation.results and (calls := _CALLS.get(conversation.prompts[-1])):
        return Reply(calls=calls)
    return Reply(text=" | ".join(result.text for result in conversation.results) or "Hello.")


class Connection:
    """A value that has no JSON form."""


@dataclass
class Customer:
    name: str
    api_key: str = "key"
    connection: Connection = field(default_factory=Connection)


class Quote(pydantic.BaseModel):
    cents: int


class Programs:
    """Holds the programs of one agent kind, and counts what they really execute.

    With `interrupt=True`, each program hangs at its half-way point, so that its process can be killed there.
    """

    def __init__(self, package: str, world: World, *, interrupt: bool = False) -> None:
        self.package, self.world, self.interrupt = package, world, interrupt
        self.ran: list[str] = []
        self.keys: dict[str, str] = {}
        """The idempotency key of the call at each half-way point."""
        world.script = script

    async def _half_way(self, name: str, call: ExecutionContext) -> None:
        self.ran.append(name)
        self.keys[name] = call.idempotency_key
        if self.interrupt:
            await asyncio.Event().wait()

    async def derived(self) -> list[str]:
        """Runs that get their ids from a task. The last is interrupted in a run that its tool started."""

        async def serve(customer: str) -> str:
            async def lookup(tenant: Context[str], call: ExecutionContext) -> str:
                """Look up the customer."""
                if customer == "bob":
                    await self._half_way("lookup bob", call)
                else:
                    self.ran.append(f"lookup {customer}")
                return f"{customer} of {tenant}"

            async def delegate() -> str:
                """Ask a colleague."""
                return str((await self.world.run("Look it up.", tools=[lookup], **own)).output)

            keyword = {"openai": "context", "pydanticai": "deps"}.get(self.package)
            own = {keyword: Customer(customer)} if keyword else {}
            context = {
                "tenant": "acme",
                "password": pydantic.SecretStr("swordfish"),
                "settings": {"region": "eu", "limit": 3, "connection": Connection()},
            }
            return str((await self.world.run("Help me.", tools=[delegate], tool_context=context, **own)).output)

        async def task() -> list[str]:
            greeting = await self.world.run("Greet me.", tools=[], tool_context={"tenant": "acme"})
            return [greeting.output, await serve("ann"), await serve("bob")]

        return await self.world.in_task(task, name=f"stored-derived-{self.package}")

    async def approvals(self) -> str:
        """Three calls that wait for a person. Each order's name says what became of it while the run was down."""

        async def pay(order: str, currency: str = "EUR") -> str:
            """Pay for an order."""
            self.ran.append(f"pay {order} {currency}")
            return f"Paid {order}"

        driver = self.world.driver
        gated = driver.adapter.tool(pay, requires_approval=True, **driver.side_by_side())
        return str((await self.world.run("Pay them.", tools=[gated], run_id="approvals")).output)

    async def unsafe(self, run_id: str) -> str:
        """A call that is not retry-safe."""

        async def ship(order: str, call: ExecutionContext) -> str:
            """Ship an order."""
            await self._half_way(f"ship {run_id}", call)
            return f"Shipped {order}"

        return str((await self.world.run("Ship it.", tools=[tool(ship, retry_safe=False)], run_id=run_id)).output)

    async def pipeline(self, name: str, *, in_task: bool, new_step: bool = False) -> list[dict[str, Any]]:
        """Two runs of a pipeline that share scoped keys. The second is interrupted in its agent's tool."""

        async def note(ticket: str) -> dict[str, str]:
            self.ran.append(f"note {ticket}")
            return {"note": f"Noted {ticket}"}

        async def quote(ticket: str) -> Quote:
            self.ran.append(f"quote {ticket}")
            return Quote(cents=len(ticket))

        async def bill(price: Quote) -> str:
            self.ran.append(f"bill {price.cents}")
            return f"Billed {price.cents}"

        def has_price(state: dict[str, Any]) -> bool:
            self.ran.append(f"guard {state['ticket']}")
            return isinstance(state["price"], Quote)

        async def settle(ticket: str) -> dict[str, Any]:
            async def lookup(call: ExecutionContext) -> str:
                """Look up the ticket."""
                if ticket == "second":
                    await self._half_way(f"lookup {name}", call)
                return f"Found {ticket}"

            agent = self.world.driver.adapter.run_agent
            desk = (
                S.capture("ticket")
                >> S.counter("user:tickets")
                >> S.counter("app:tickets")
                >> (step(note) >> step(note) if new_step else step(note))
                >> step(quote, writes="price")
                >> S.guard(has_price)
                >> step(agent, "Look it up.", writes="found", **self.world.built(tools=[lookup]))
                >> step(note)
                >> step(bill, writes="bill")
            )
            return await desk.run(
                ticket,
                state={"region": "eu", "connection": Connection()},
                name=name,
                memory_key=name,
                on_drift="raise",
                run_id=None if in_task else f"{name}-{ticket}",
            )

        async def both() -> list[dict[str, Any]]:
            return [await settle("first"), await settle("second")]

        return await (self.world.in_task(both, name=f"stored-{name}") if in_task else both())

    async def fan_out(self, name: str, *, in_task: bool) -> dict[Any, Any]:
        """A fan-out that is interrupted in the third of its four elements."""

        async def remind(
            cents: int, call: ExecutionContext, element_id: Context[str], tone: Context[str] = "kind"
        ) -> Quote:
            if element_id == "43":
                await self._half_way(f"remind 43 {name}", call)
            else:
                self.ran.append(f"remind {element_id} {tone}")
            return Quote(cents=cents + int(element_id))

        async def everyone() -> dict[Any, Any]:
            return await fan_out(
                remind,
                ["41", {"element_id": "42", "tone": "firm", "connection": Connection()}, "43", "44"],
                inputs={"cents": 100},
                concurrency=1,
                on_drift="raise",
                run_id=None if in_task else name,
            )

        return await (self.world.in_task(everyone, name=f"stored-{name}") if in_task else everyone())
