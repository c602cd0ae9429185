"""What runs in a process that is to be killed: the agent, its tools and its approvers. Each reports as it acts."""

import asyncio
import hashlib
import json
import random
import socket
import time
from pathlib import Path
from typing import Any, NoReturn

import flyte

from flyteplugins.agents.core import ExecutionContext, Runs, ToolError
from flyteplugins.agents.core.testing import Driver, loopback_only

from .job import DENIED, GATED, SPECIALIST, Job

_LONGEST_TOOL = 0.03
_BLOB_BYTES = 20_000

env = flyte.TaskEnvironment("soak")

_ledger: socket.socket
_attempt: int


def _report(event: str, **facts: str) -> None:
    """One packet, which no kill can cut short or take back."""
    _ledger.send(json.dumps({"event": event, **facts}).encode())


def _act(order: str, context: ExecutionContext) -> str:
    _report("ran", order=order, key=context.idempotency_key)
    return f"<{order}#{_attempt}>"


async def _act_slowly(order: str, context: ExecutionContext) -> str:
    receipt = _act(order, context)
    await asyncio.sleep(random.uniform(0, _LONGEST_TOOL))
    return receipt


async def lookup(order: str, context: ExecutionContext) -> str:
    """Look up an order."""
    return await _act_slowly(order, context)


def reserve(order: str, context: ExecutionContext) -> str:
    """Reserve the money for an order."""
    receipt = _act(order, context)
    time.sleep(random.uniform(0, _LONGEST_TOOL))
    return receipt


async def fetch(order: str, context: ExecutionContext) -> str:
    """Fetch an order's documents, which are large."""
    return f"{await _act_slowly(order, context)} {hashlib.shake_256(order.encode()).hexdigest(_BLOB_BYTES)}"


async def decline(order: str, context: ExecutionContext) -> str:
    """Charge a card, which is declined."""
    raise ToolError(await _act_slowly(order, context))


@env.task
async def refund(order: str, context: ExecutionContext) -> str:
    """Refund an order."""
    return await _act_slowly(order, context)


async def cancel(order: str, context: ExecutionContext) -> str:
    """Cancel an order."""
    return await _act_slowly(order, context)


async def _decide(tool: str, order: str) -> bool:
    _report("asked", order=order)
    await asyncio.sleep(random.uniform(0, _LONGEST_TOOL))
    return not tool.endswith(DENIED)


async def _callback(tool: Any, args: dict[str, Any]) -> bool:
    return await _decide(tool.name, args["order"])


async def _operate(job: Job) -> NoReturn:
    """Answer the job's stored requests, as `flyte agents approve` and `deny` do."""
    runs = Runs()
    while True:
        await asyncio.sleep(0.05)
        for wait in await runs.waits():
            if (order := wait.args["order"]).startswith(f"{job.name}/"):
                await (runs.approve if await _decide(wait.tool or "", order) else runs.deny)(wait.id)


def _keywords(driver: Driver, job: Job) -> dict[str, Any]:
    targets: dict[str, Any] = {"refund": refund} | {f.__name__: f for f in (lookup, reserve, fetch, decline, cancel)}
    tools = [
        driver.adapter.tool(target, requires_approval=name in GATED, **driver.side_by_side())
        for name, target in targets.items()
    ]
    if job.code_mode:
        agent = {"tools": tools, "code_mode": True, **driver.built(driver.model_names[0])}
    else:
        # Claude's driver serves both lists from one server, which takes each name once.
        agent = driver.with_sub_agent(
            tools=[] if job.kind == "claude" else tools, instructions=SPECIALIST, its_tools=tools
        )
    return agent | {
        "run_id": None if job.in_task else job.name,
        "memory_key": job.memory_key,
        "approval_callback": _callback if job.callback else None,
        "on_drift": "raise",
    }


async def _answer(driver: Driver, job: Job) -> str:
    if not job.streamed:
        return str(await driver.adapter.run_agent(job.prompt, **_keywords(driver, job)))
    events = [event async for event in driver.adapter.stream_agent(job.prompt, **_keywords(driver, job))]
    return str(events[-1].data["result"].output)


async def _answer_in_task(driver: Driver, job: Job) -> str:
    @env.task(report=True)
    async def support() -> str:
        return await _answer(driver, job)

    await flyte.init.aio()
    runner = flyte.with_runcontext(mode="local", name=job.name, raw_data_path=str(Path.cwd() / "raw"))
    run: Any = await runner.run.aio(support)
    return str(run.outputs()[0])


async def _main(driver: Driver, job: Job) -> str:
    work = [(_answer_in_task if job.in_task else _answer)(driver, job), *([] if job.callback else [_operate(job)])]
    done, _ = await asyncio.wait(map(asyncio.ensure_future, work), return_when=asyncio.FIRST_COMPLETED)
    return done.pop().result()


def attempt(driver: Driver, job: Job, number: int, ledger: socket.socket) -> None:
    global _ledger, _attempt
    _ledger, _attempt = ledger, number
    try:
        with loopback_only():
            output = asyncio.run(_main(driver, job))
    except BaseException as error:
        _report("failed", text=f"{type(error).__name__}: {error}"[:5000])
        raise
    _report("finished", text=output)
