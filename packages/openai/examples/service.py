"""A support service. Stop or redeploy it at any moment, and each ticket goes on where it stopped.

uvicorn service:app --timeout-graceful-shutdown 2  # Needs fastapi and uvicorn. Add your own authentication.
curl -X PUT 'localhost:8000/tickets/t-42?text=Refund+order+42' && curl -N localhost:8000/tickets/t-42/events
"""

import json
from contextlib import asynccontextmanager

from fastapi import FastAPI, Header
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse, StreamingResponse

from flyteplugins.agents import core
from flyteplugins.agents.openai import run_agent, tool


@tool(requires_approval=True)
async def refund(order: str, amount: float) -> str:
    """Send an order's money back."""
    return f"Refunded {amount:.2f} for order {order}."


async def support(text: str) -> str:
    return await run_agent(text, model="gpt-4.1", instructions="Help the customer.", tools=[refund])


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with core.Worker([support]):
        yield


app, runs = FastAPI(lifespan=lifespan), core.Runs()
STATUSES = {core.ConfigError: 400, core.NotFoundError: 404, core.RunConflictError: 409, core.AlreadyDecidedError: 409}
for error, status in STATUSES.items():
    app.add_exception_handler(error, lambda _, error, status=status: JSONResponse({"detail": str(error)}, status))


@app.put("/tickets/{ticket}")
async def start(ticket: str, text: str):
    return {"status": (await runs.start(support, {"text": text}, run_id=ticket, budget=core.Budget(cost=2))).status}


@app.get("/tickets/{ticket}/events")
async def events(ticket: str, last_event_id: str | None = Header(None)):
    await runs.get(ticket)  # An unknown ticket gets its 404 before the stream starts.
    lines = (
        f"id: {event.cursor}\nevent: {event.type}\ndata: {json.dumps(jsonable_encoder(event))}\n\n"
        async for event in runs.watch(ticket, after=last_event_id)
    )
    return StreamingResponse(lines, media_type="text/event-stream")


@app.post("/approvals/{request}", status_code=204)
async def decide(request: str, approved: bool, by: str):
    await (runs.approve(request, by=by) if approved else runs.deny(request, by=by))
