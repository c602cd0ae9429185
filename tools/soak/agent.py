"""What runs in a process that is to be killed: the agent, its tools and its approvers. Each reports as it acts."""

import asyncio
import contextlib
import hashlib
import json
import random
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import flyte

from flyteplugins.agents.core import ExecutionContext, Runs, ToolError
from flyteplugins.agents.core._cli import agents
from flyteplugins.agents.core.testing import Driver, loopback_only

from .job import DENIED, GATED, SPECIALIST, UNSAFE, Job

_BLOB_BYTES = 20_000

env = flyte.TaskEnvironment("soak")

drivers: dict[str, Driver] = {}

_ledger: socket.socket
_attempt: int
_in_worker = False


def _report(event: str, **facts: str) -> None:
    """One packet, which no kill can cut short or take back."""
    _ledger.send(json.dumps({"event": event, **facts}).encode())


def _pause() -> float:
    return random.uniform(0, 0.3 if _in_worker else 0.03)


@contextlib.contextmanager
def _acting(order: str, context: ExecutionContext) -> Iterator[str]:
    _report("ran", order=order, key=context.idempotency_key)
    yield f"<{order}#{_attempt}>"
    if _in_worker:
        _report("returned", order=order)


async def _act_slowly(order: str, context: ExecutionContext) -> str:
    with _acting(order, context) as receipt:
        await asyncio.sleep(_pause())
    return receipt


async def lookup(order: str, context: ExecutionContext) -> str:
    """Look up an order."""
    return await _act_slowly(order, context)


def reserve(order: str, context: ExecutionContext) -> str:
    """Reserve the money for an order."""
    with _acting(order, context) as receipt:
        time.sleep(_pause())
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
    await asyncio.sleep(_pause())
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
        driver.adapter.tool(
            target,
            requires_approval=name in GATED,
            retry_safe=not (_in_worker and name in UNSAFE),
            **driver.side_by_side(),
        )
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
        "run_id": None if job.in_task or _in_worker else job.name,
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


def attempt(job: Job, number: int, ledger: socket.socket) -> None:
    global _ledger, _attempt
    _ledger, _attempt = ledger, number
    try:
        with loopback_only():
            output = asyncio.run(_main(drivers[job.kind], job))
    except BaseException as error:
        _report("failed", text=f"{type(error).__name__}: {error}"[:5000])
        raise
    _report("finished", text=output)


async def settle(job: Job) -> str:
    """The function that workers run."""
    _report("entered", job=job.name)
    try:
        return await _answer(drivers[job.kind], job)
    finally:
        _report("left", job=job.name)


def work(flags: list[str], number: int, ledger: socket.socket) -> None:
    global _ledger, _attempt, _in_worker
    _ledger, _attempt, _in_worker = ledger, number, True
    with loopback_only():
        agents.main(["work", f"{__name__}:{settle.__name__}", *flags], standalone_mode=False)
