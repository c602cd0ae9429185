"""Start a worker and the console, with jobs that each need something else. `demo.py --ui` runs this, given a port."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import demo_jobs as jobs

from flyteplugins.agents.core import Budget, Runs, Worker
from flyteplugins.agents.core.testing import ScriptedProvider, clean_environment
from flyteplugins.agents.core.web._local import serve

JOBS = [jobs.refunds, jobs.retention, jobs.payments, jobs.shipping, jobs.research, jobs.coding, jobs.triage]
GUIDE = """
  refund-42      waits for your approval
  late-57        asks you a question
  invoice-2081   was stopped during a payment, whose outcome is unknown
  parcel-63      has failed, and goes on if you retry it
  suppliers      has used up its budget
  fix-total      has changed two files
  triage         is writing its answer now

The models are scripted, so no key is needed. Ctrl-C stops the demo and deletes its runs.
"""


async def demonstrate(port: int) -> None:
    runs, own_task = Runs(), asyncio.current_task()
    assert own_task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, own_task.cancel)

    async def start(job: Callable[..., Any], run_id: str, team: str, request: str, cost: float | None = 2) -> None:
        budget = Budget(cost=cost) if cost else None
        await runs.start(job, {"request": request}, run_id=run_id, labels={"team": team}, budget=budget)

    await start(jobs.refunds, "refund-42", "support", "Order 42 arrived broken. I would like my money back.")
    await start(jobs.retention, "late-57", "support", "Order 57 is still not here, and I am thinking of cancelling.")
    await start(jobs.shipping, "parcel-63", "support", "Where is order 63?")
    await start(jobs.research, "suppliers", "finance", "Find a cheaper supplier of teapots.", cost=0.0008)
    await start(jobs.coding, "fix-total", "engineering", "The basket's total is wrong. Fix it, and add a test.")
    await Worker(JOBS, concurrency=1).run_due()

    await start(jobs.payments, "invoice-2081", "finance", "Pay invoice INV-2081 from the glassworks.")
    async with Worker(JOBS, drain=0):  # This worker stops in the middle of the payment, as in a hasty deploy.
        await asyncio.wait_for(jobs.payment_sent.wait(), 60)
    await Worker(JOBS).run_due()

    await start(jobs.triage, "triage", "support", "Sort today's tickets into the teams' queues.", cost=None)
    async with Worker(JOBS, drain=0):
        await serve(runs, port=port, announce=lambda link: print(f"{GUIDE}\nOpen {link}", flush=True))


def main(port: int) -> None:
    print("Starting seven jobs...", flush=True)
    logging.getLogger("flyteplugins.agents").setLevel(logging.CRITICAL)  # The console shows the planned failures.
    with (
        contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError),
        tempfile.TemporaryDirectory(prefix="agents-demo-") as folder,
        contextlib.chdir(folder),
        ScriptedProvider(jobs.script) as provider,
    ):
        os.environ.clear()
        os.environ.update(clean_environment(Path(folder), provider.url), FLYTE_AGENTS_HOME=f"{folder}/journal")
        Path("shop").mkdir()
        Path("shop/shop.py").write_text(jobs.SHOP)
        asyncio.run(demonstrate(port))


if __name__ == "__main__":
    main(int(sys.argv[1]))
