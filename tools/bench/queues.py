"""One job through our queue and through that of DBOS: a Pydantic AI run or, with no turns, an empty function."""

import asyncio
import contextlib
import sqlite3
from collections import defaultdict
from typing import Any

from . import workloads

CONCURRENCY = 64
_DBOS_POLL_SECONDS = 0.01

_agents: list[Any] = []
_open = contextlib.AsyncExitStack()
# A caller asks for its result only once the function has returned, so that polling for results slows neither queue.
_returned = defaultdict[str, asyncio.Event](asyncio.Event)


async def read(turns: int, run_id: str) -> str:
    from flyteplugins.agents.pydanticai import run_agent

    output = await run_agent(str(turns), agent=_agents[0], max_turns=turns + 1) if turns else workloads.DONE
    _returned[run_id].set()
    return str(output)


async def ours() -> workloads.Job:
    from flyteplugins.agents.core import Runs, Worker

    async def job(turns: int, run_id: str) -> object:
        await runs.start(read, {"turns": turns, "run_id": run_id}, run_id=run_id)
        await _returned[run_id].wait()
        return await runs.result(run_id)

    _agents.append(workloads.pydantic_agent())
    runs = Runs()
    await _open.enter_async_context(Worker([read], concurrency=CONCURRENCY))
    return job


async def dbos() -> workloads.Job:
    """DBOS syncs each commit, as we do. It also gets a WAL like ours, which is faster than its default."""
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    with contextlib.closing(sqlite3.connect("data/dbos.sqlite")) as db:
        db.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": "sqlite:///data/dbos.sqlite", "log_level": "ERROR"})
    agent = workloads.pydantic_agent(DBOSDurability(), tool=DBOS.step()(workloads.page))
    loop = asyncio.get_running_loop()

    @DBOS.workflow()
    async def read(turns: int, run_id: str) -> str:
        output = await workloads.run_pydantic(agent, turns) if turns else workloads.DONE
        loop.call_soon_threadsafe(lambda: _returned[run_id].set())
        return output

    async def job(turns: int, run_id: str) -> object:
        with SetWorkflowID(run_id):
            handle = await queue.enqueue_async(read, turns, run_id)
        await _returned[run_id].wait()
        return await handle.get_result(polling_interval_sec=5 * _DBOS_POLL_SECONDS)

    DBOS.launch()
    queue = await DBOS.register_queue_async(
        "jobs", worker_concurrency=CONCURRENCY, polling_interval_sec=_DBOS_POLL_SECONDS
    )
    return job
