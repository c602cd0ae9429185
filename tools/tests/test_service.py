"""The FastAPI example, through real HTTP. It is here because only the workspace's environment has FastAPI."""

import asyncio
import contextlib
import importlib
import json
import socket
import sys
import threading
from pathlib import Path

import httpx
import uvicorn

from flyteplugins.agents.core.testing import Call, Reply, World

EXAMPLES = Path(__file__).parents[2] / "packages/openai/examples"
ANSWER = "Your money is on its way back to you."


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.ensure_future(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as http:
                yield http
        finally:
            server.should_exit = True
            await running


async def read_until(http, seen, type):
    """Connect as a browser does, and hang up at the first event of this type."""
    headers = {"Last-Event-ID": seen[-1]["id"]} if seen else {}
    async with http.stream("GET", "/tickets/t-42/events", headers=headers) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        fields = {}
        async for line in response.aiter_lines():
            if line:
                fields.update([line.split(": ", 1)])
                continue
            seen.append(json.loads(fields["data"]) | {"id": fields["id"]})
            if fields["event"] == type:
                break
    return seen[-1]["data"]


async def test_service_streams_a_ticket_and_takes_its_approval_after_a_restart(tmp_path, monkeypatch):
    text_seen, seen = threading.Event(), []

    def script(conversation):
        if conversation.results:
            return Reply(text=ANSWER, after_first_delta=lambda: text_seen.wait(60))
        return Reply(calls=[Call("refund", {"order": "42", "amount": 59})])

    with World(None, tmp_path) as world:
        world.script = script
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.delitem(sys.modules, "service", raising=False)
        app = importlib.import_module("service").app
        async with serving(app) as http:
            assert (await http.get("/tickets/t-42/events")).status_code == 404
            assert (await http.put("/tickets/t-42", params={"text": "Refund order 42."})).status_code == 200
            assert (await http.put("/tickets/t-42", params={"text": "Another."})).status_code == 409
            request = await read_until(http, seen, "approval_request")
        async with serving(app) as http:
            approval = f"/approvals/{request['id']}?approved=true&by=ann"
            assert [(await http.post(approval)).status_code for _ in range(2)] == [204, 409]
            assert (await read_until(http, seen, "text_delta"))["text"] != ANSWER
            text_seen.set()
            assert (await read_until(http, seen, None))["result"]["output"] == ANSWER
        assert [result.text for result in world.last.results] == ["Refunded 59.00 for order 42."]
        assert len(world.provider.answered) == 2
    assert "".join(event["data"]["text"] for event in seen if event["type"] == "text_delta") == ANSWER
    assert [event["type"] for event in seen if event["type"] != "text_delta"] == [
        *("agent_start", "agent_start", "turn_start", "turn_end"),
        *("tool_start", "approval_request", "approval_decision", "tool_end"),
        *("turn_start", "turn_end", "agent_end", "agent_end"),
    ]
