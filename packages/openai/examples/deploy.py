"""A support desk on a cluster: an app takes tickets, and Flyte runs an agent for each. It needs fastapi and uvicorn.

export FLYTE_AGENTS_STORE=s3://BUCKET/agents AGENTS_GIT=https://HOST/ORG/REPO@COMMIT
flyte deploy deploy.py desk
"""

import os
from contextlib import asynccontextmanager

import flyte
import flyte.app
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from flyte.app.extras import FastAPIAppEnvironment

from flyteplugins.agents.core import (
    AlreadyDecidedError,
    Budget,
    ExecutionContext,
    NotFoundError,
    RunConflictError,
    Runs,
    Worker,
    agents_image,
)
from flyteplugins.agents.openai import run_agent, tool

# The image. Every pod imports this file, so each needs fastapi.
source = {"git": os.environ["AGENTS_GIT"]} if "AGENTS_GIT" in os.environ else {"wheels": "wheels"}
image = agents_image(flyte.Image.from_debian_base().with_pip_packages("fastapi", "uvicorn"), ["openai"], **source)

# The store.
common = {"image": image, "env_vars": {"FLYTE_AGENTS_STORE": os.environ["FLYTE_AGENTS_STORE"]}}

# The tasks. Each environment has its own resources and secrets.
payments = flyte.TaskEnvironment("payments", secrets=flyte.Secret("payments", as_env_var="PAYMENTS_KEY"), **common)
agents = flyte.TaskEnvironment(
    "agents",
    resources=flyte.Resources(cpu=1, memory="1Gi"),
    secrets=flyte.Secret("openai", as_env_var="OPENAI_API_KEY"),
    depends_on=[payments],
    **common,
)


@tool(requires_approval=lambda args: args["amount"] > 100)
@payments.task
async def refund(order: str, amount: float, call: ExecutionContext) -> str:
    """Send an order's money back."""
    # Call your payment provider here, with os.environ["PAYMENTS_KEY"] and this key.
    return f"Refunded {amount:.2f} for order {order}, under the key {call.idempotency_key}."


@agents.task(report=True)
async def support(text: str) -> str:
    return await run_agent(text, model="gpt-4.1", instructions="Help the customer.", tools=[refund])


# The launcher. It starts a new Flyte run for each job that is due.
@asynccontextmanager
async def launching(app: FastAPI):
    async with Worker([support]):
        yield


# The app. One replica stays up for the launcher's sake.
api, runs = FastAPI(lifespan=launching), Runs()
desk = FastAPIAppEnvironment("desk", app=api, scaling=flyte.app.Scaling(replicas=(1, 2)), depends_on=[agents], **common)


@api.put("/tickets/{ticket}")
async def start(ticket: str, text: str):
    return {"status": (await runs.start(support, {"text": text}, run_id=ticket, budget=Budget(cost=2))).status}


@api.get("/tickets/{ticket}")
async def show(ticket: str):
    run = await runs.get(ticket)
    return {"status": run.status, "waits": run.waits, "answer": run.output}


@api.post("/approvals/{request}", status_code=204)
async def decide(request: str, approved: bool, by: str):
    await (runs.approve(request, by=by) if approved else runs.deny(request, by=by))


@api.exception_handler(NotFoundError)
async def unknown(request, error):
    return JSONResponse({"detail": "There is no such ticket or request."}, 404)


@api.exception_handler(AlreadyDecidedError)
@api.exception_handler(RunConflictError)
async def conflict(request, error):
    return JSONResponse({"detail": str(error)}, 409)


# A launcher for those who have no app, or let theirs scale to zero: flyte deploy deploy.py cron
cron = flyte.TaskEnvironment("cron", depends_on=[agents], **common)


@cron.task(triggers=flyte.Trigger.minutely())
async def launch_due() -> None:
    await Worker([support]).run_due()
