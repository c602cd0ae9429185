"""A Flyte app with an agent. The tests of apps bundle this file, and start it with Flyte's own entry point."""

import contextlib
import json
import os
from collections.abc import AsyncIterator

import fastapi
import flyte
import uvicorn
from fastapi.responses import JSONResponse, StreamingResponse
from flyte.app.extras import FastAPIAppEnvironment

from flyteplugins.agents.core import AgentError, Runs, Worker, agents_image, tool
from flyteplugins.agents.core.testing import _ledger, loopback_only
from flyteplugins.agents.openai import run_agent

image = agents_image(flyte.Image.from_debian_base(), ["openai"], wheels="wheels")
env = flyte.TaskEnvironment("desk_jobs", image="unused")


@tool(requires_approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return await _ledger.act_async("refund", order=order)


async def answer(run_id: str | None = None) -> str:
    with loopback_only():
        return str(await run_agent("Refund my order.", model="gpt-4.1", tools=[_ledger.lookup, refund], run_id=run_id))


@env.task
async def support() -> str:
    return await answer()


@contextlib.asynccontextmanager
async def lifespan(_: fastapi.FastAPI) -> AsyncIterator[None]:
    async with Worker([support], suspend_after=2) if "DESK_LAUNCHES_JOBS" in os.environ else contextlib.nullcontext():
        yield


api = fastapi.FastAPI(lifespan=lifespan)
runs = Runs()
desk = FastAPIAppEnvironment(
    name="desk",
    app=api,
    image=image,
    uvicorn_config=uvicorn.Config(api, host="127.0.0.1", port=0, ws="none"),  # Each replica logs the port that it got.
)


@api.exception_handler(AgentError)
async def explain(_: fastapi.Request, error: AgentError) -> JSONResponse:
    return JSONResponse(f"{type(error).__name__}: {error}", 500)


@api.post("/ask")
async def ask(run_id: str | None = None) -> str:
    return await answer(run_id)


@api.post("/start")
async def start(run_id: str) -> str:
    return (await runs.start(support, {}, run_id=run_id)).id


@api.get("/events")
async def events(run_id: str) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        async for event in runs.watch(run_id):
            yield json.dumps({"type": event.type, "path": event.path}) + "\n"

    return StreamingResponse(lines())


@api.post("/approve")
async def approve(run_id: str) -> str | None:
    (wait,) = await runs.waits(run_id=run_id)
    return (await runs.approve(wait.id)).tool
