"""The program that wrote the stored runs. It has to stay the same program: add to it, and change nothing."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from flyteplugins.agents.core import ExecutionContext, RunResult, durable_step, tool
from flyteplugins.agents.core.testing import Call, Conversation, Driver, Reply, World
from flyteplugins.agents.core.testing._ledger import act_async

FOLDER = Path(__file__).parent
DRIVERS = {
    "adk": "GeminiApi",
    "claude": "Claude",
    "core": "LiteLlmChat",
    "openai": "Responses",
    "pydanticai": "Responses",
}
STORES = {"sqlite": "FLYTE_AGENTS_HOME", "objects": "FLYTE_AGENTS_STORE"}
PROMPTS = {"finished": "Where is order 42?", "interrupted": "Refund it.", "later": "Thank you."}


def driver(package: str) -> Driver:
    file = FOLDER.parents[1] / "packages" / package / "tests/test_conformance.py"
    spec = importlib.util.spec_from_file_location(f"{package}_drivers", file)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    made: Driver = getattr(module, DRIVERS[package])()
    return made


async def read_terms() -> str:
    """Read the terms, which are long enough to be stored as a blob."""
    await act_async("read_terms")
    return "Caveat émptor. " * 3000


async def refund(order: str, call: ExecutionContext) -> str:
    """Refund an order."""
    invoice = await durable_step("invoice", lambda: act_async("invoice", order=order))
    await act_async("refund", key=call.idempotency_key)
    return f"Refunded {order} after {invoice}"


def script(conversation: Conversation) -> Reply:
    turn = len(conversation.prompts), len(conversation.results)
    calls = {(1, 0): Call("read_terms"), (2, 1): Call("refund", {"order": "42"})}
    return Reply(calls=[calls[turn]]) if turn in calls else Reply(text=f"Answer {conversation.nonce}.")


async def run(world: World, run_id: str, *, approves: bool = False) -> RunResult[Any]:
    """One of three runs that share a conversation."""
    world.script = script
    return await world.run(
        PROMPTS[run_id],
        tools=[read_terms, tool(refund, requires_approval=True)],
        approval_callback=lambda *_: approves,
        memory_key="ann",
        run_id=run_id,
    )
