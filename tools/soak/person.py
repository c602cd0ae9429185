"""The person who approves, resolves and cancels. They work in the attempt's process, so kills hit their writes too."""

import asyncio
from typing import Any, NoReturn

from flyteplugins.agents.core import Runs, Wait

from . import acts, briefing
from .job import DENIED, Job

_POLL_SECONDS = 0.05


async def _decide(tool: str, order: str) -> bool:
    briefing.report("asked", order=order)
    await asyncio.sleep(acts.pause())
    return not tool.endswith(DENIED)


async def callback(tool: Any, args: dict[str, Any]) -> bool:
    return await _decide(tool.name, args["order"])


async def _waits(runs: Runs, job: Job, kind: str) -> list[Wait]:
    return [wait for wait in await runs.waits() if wait.kind == kind and wait.args["order"].startswith(f"{job.name}/")]


async def _answer_approvals(runs: Runs, job: Job) -> None:
    for wait in await _waits(runs, job, "approval"):
        order = wait.args["order"]
        await (runs.approve if await _decide(wait.tool or "", order) else runs.deny)(wait.id)
        briefing.report("answered", order=order)


async def settle_waits(job: Job) -> None:
    """Answer what a run that is down is waiting for."""
    runs = Runs()
    if job.approver != "callback":
        await _answer_approvals(runs, job)
    for wait in await _waits(runs, job, "outcome"):
        briefing.report("resolving", order=(order := wait.args["order"]))
        receipt = briefing.current.receipts.get(order)
        await (runs.resolve(wait.id, result=receipt) if receipt else runs.resolve(wait.id, retry=True))


async def watch(job: Job) -> NoReturn:
    """Attend to a live run. This is one loop, so that no approval races with the cancellation."""
    runs = Runs()
    while not (job.cancelled and acts.stalled.is_set()):
        if job.approver == "operator":
            await _answer_approvals(runs, job)
        await asyncio.sleep(_POLL_SECONDS)
    await runs.cancel(job.name)
    briefing.report("cancelled")
    while True:
        await asyncio.Event().wait()
