"""Builds a job's agent with its SDK's conformance driver, and runs it."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from flyteplugins.agents.core import Budget, step
from flyteplugins.agents.core.testing import Driver

from . import acts, briefing, person, warehouse, workspace
from .job import GATED, SPECIALIST, Job

drivers: dict[str, Driver] = {}


async def answer(job: Job) -> str:
    driver = drivers[job.kind]
    memory = {"memory_key": job.memory_key} if job.memory_key else {}
    async with _built(driver, job) as agent:
        if job.shape == "pipeline":
            return await _through_pipeline(driver, job, agent | memory)
        keywords = agent | memory | _recording(job)
        if job.has_own_entry:
            return str((await driver.run_through(job.entry, job.prompt, keywords))[0])
        if job.entry == "run_agent":
            return str(await driver.adapter.run_agent(job.prompt, **keywords))
        events = [event async for event in driver.adapter.stream_agent(job.prompt, **keywords)]
        return str(events[-1].data["result"].output)


@contextlib.asynccontextmanager
async def _built(driver: Driver, job: Job) -> AsyncIterator[dict[str, Any]]:
    if job.shape == "MCP server":
        server = warehouse.address(briefing.current.mcp_port, briefing.current.number, stdio=job.stdio)
        async with driver.with_mcp(server) as agent:
            yield agent
        return
    tools = [
        driver.adapter.tool(
            target, requires_approval=name in GATED, retry_safe=not job.is_unsafe(name), **driver.side_by_side()
        )
        for name, target in acts.BY_NAME.items()
    ]
    if job.shape == "code mode":
        yield {"tools": tools, "code_mode": True, **driver.built(driver.model_names[0])}
    else:
        build = driver.with_handoff if job.shape == "handoff" else driver.with_sub_agent
        # Claude's driver serves both lists from one server, which takes each name once.
        yield build(tools=[] if job.kind == "claude" else tools, instructions=SPECIALIST, its_tools=tools)


def _recording(job: Job) -> dict[str, Any]:
    turns = briefing.current.turns
    keywords = {
        "on_drift": "raise",
        "run_id": job.host == "script" and job.name,
        "approval_callback": job.approver == "callback" and person.callback,
        "on_wait": job.approver == "suspension" and job.host != "worker" and "suspend",
        "budget": turns and Budget(turns=turns),
        "folder": job.folder and workspace.FOLDER,
    }
    return {name: value for name, value in keywords.items() if value}


async def _through_pipeline(driver: Driver, job: Job, agent: dict[str, Any]) -> str:
    """Two functions side by side, then the agent, then a third function."""
    keys = {f"receipt_{index}": f"{slot}~fixed" for index, slot in enumerate(job.pipeline_slots)}
    first, second, third = (step(acts.lookup, order=order, writes=key) for key, order in keys.items())
    pipeline = (first + second) >> step(driver.adapter.run_agent, writes="answer", **agent) >> third
    state = await pipeline.run(job.prompt, **_recording(job))
    return " ".join(state[key] for key in ("answer", *keys))
