"""The job as a Temporal workflow. Temporal wants its class at the top level of a module."""

import asyncio
import os
from datetime import timedelta

from pydantic_ai.durable_exec.temporal import AgentPlugin, PydanticAIPlugin, TemporalDurability
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from .workloads import Job, pydantic_agent, run_pydantic

_agent = pydantic_agent(TemporalDurability())
_workers: list[asyncio.Future[None]] = []


@workflow.defn
class Read:
    @workflow.run
    async def run(self, turns: int) -> str:
        return await run_pydantic(_agent, turns)


async def start() -> Job:
    client = await Client.connect(os.environ["TEMPORAL_ADDRESS"], plugins=[PydanticAIPlugin()])
    worker = Worker(
        client,
        task_queue="bench",
        workflows=[Read],
        plugins=[AgentPlugin(_agent)],
        workflow_runner=UnsandboxedWorkflowRunner(),
    )
    _workers.append(asyncio.ensure_future(worker.run()))
    limit = timedelta(minutes=5)
    return lambda turns, run_id: client.execute_workflow(
        Read.run, turns, id=run_id, task_queue="bench", execution_timeout=limit
    )
