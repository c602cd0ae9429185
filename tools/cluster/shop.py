"""What the cluster tests run. Each test copies this file into the image of its pods."""

import asyncio
import json
import os
import runpy
from pathlib import Path

import flyte
from flyte.remote._task import LazyEntity, TaskDetails
from flyteidl2.task import task_definition_pb2

from flyteplugins.agents.core import Budget, Context, ExecutionContext, Param, RunConflictError, tool
from flyteplugins.agents.core.testing import _ledger, loopback_only

env = flyte.TaskEnvironment("shop", image="unused")


def shared(name):
    """A file through which a test steers its pods. It is not on their disks."""
    return Path(os.environ["SHOP_FOLDER"], name)


def driver():
    path, _, name = os.environ["CONFORMANCE_DRIVER"].rpartition(":")
    return runpy.run_path(path)[name]()


@tool
@env.task
async def refund(order: str) -> str:
    """Refund an order."""
    return await _ledger.act_async("refund", order=order)


@env.task
async def pay(order: str, tenant: Context[str], limit: Param[float], call: ExecutionContext) -> str:
    """Pay for an order."""
    call.on_cancel(lambda: _ledger.act("cancelled"))
    return await _ledger.act_async("pay", order=order, tenant=tenant, limit=limit, key=call.idempotency_key)


async def charge(order: str, call: ExecutionContext) -> str:
    """Charge for an order."""
    return await _ledger.act_async("charge", order=order, key=call.idempotency_key)


@env.task
async def double(text: str) -> str:
    """Write a text twice."""
    await _ledger.act_async("double", length=len(text))
    return text * 2


@env.task
async def delegate() -> str:
    """Have another agent do it."""
    return await agent("Inner.", tools=[_ledger.lookup])


@env.task
async def quote(order: str, rate: float = 1.5) -> float:
    """Price an order."""
    await _ledger.act_async("quote", order=order)
    return float(order) * rate


async def deployed_quote():
    spec = task_definition_pb2.TaskSpec.FromString(await asyncio.to_thread(shared("quote.pb").read_bytes))
    return TaskDetails(task_definition_pb2.TaskDetails(task_id={"name": "shop.quote"}, spec=spec))


TOOLS = {
    "lookup": _ledger.lookup,
    "refund": refund,
    "gated": tool(refund, requires_approval=True),
    "pay": tool(pay, params={"limit": 100}),
    "unsafe": tool(pay, params={"limit": 100}, retry_safe=False),
    "charge": charge,
    "double": double,
    "delegate": delegate,
    "remote": LazyEntity("shop.quote", deployed_quote),
}


async def agent(prompt, **keywords):
    sdk = driver()
    with loopback_only():
        return await sdk.adapter.run_agent(prompt, **sdk.built(sdk.model_names[0]), **keywords)


@env.task(retries=2)
async def support(prompt: str, tools: list[str]) -> str:
    """Each attempt takes its keywords from a file, and is cancelled when another file appears."""
    keywords = json.loads(await asyncio.to_thread(shared("keywords.json").read_text))
    keywords["budget"] = Budget(**keywords["budget"]) if "budget" in keywords else None
    running = asyncio.ensure_future(agent(prompt, tools=[TOOLS[name] for name in tools], **keywords))
    while not (await asyncio.wait([running], timeout=0.05))[0]:
        if await asyncio.to_thread(shared("cancel").exists):
            running.cancel()
    return "cancelled" if running.cancelled() else running.result()


@env.task(retries=1)
async def persistent(run_id: str) -> str:
    """Opens its run a second time if another process takes it over."""
    try:
        return await agent("Look it up.", tools=[_ledger.lookup], run_id=run_id)
    except RunConflictError:
        await _ledger.act_async("reopen")
        return await agent("Look it up.", tools=[_ledger.lookup], run_id=run_id)
