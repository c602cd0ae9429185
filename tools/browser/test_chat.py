import asyncio
import runpy
import socket
from pathlib import Path

import pytest
import uvicorn
from playwright.async_api import expect

from flyteplugins.agents import openai
from flyteplugins.agents.core import ChatAgent
from flyteplugins.agents.core.testing import Call, Reply, World

EXAMPLE = Path(__file__).parents[2] / "packages/core/examples/chat.py"


def script(conversation):
    if not conversation.results:
        return Reply(calls=[Call("look_up_order", {"order": "42"})])
    return Reply(text="Order 42 is out for delivery." if "delivery" in conversation.results[0].text else "Lost.")


@pytest.mark.parametrize("kind", ["native", "adapter"])
async def test_message_gets_its_answer(page, screenshot, tmp_path, kind):
    example = runpy.run_path(str(EXAMPLE))
    chat = example["chat"]
    if kind == "adapter":
        chat.agent = ChatAgent(openai.run_agent, model="gpt-4.1", tools=[example["look_up_order"]])
    server = uvicorn.Server(uvicorn.Config(chat.build_fastapi_app(), log_config=None, ws="none"))
    with World(None, tmp_path / "world") as world, socket.create_server(("127.0.0.1", 0)) as listener:
        world.script, serving = script, asyncio.ensure_future(server.serve([listener]))
        try:
            await page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
            await page.fill("#userInput", "Where is order 42?")
            await page.click("#sendBtn")
            await expect(page.locator("#messages")).to_contain_text("Order 42 is out for delivery.", timeout=60_000)
            await expect(page.locator("#toolCards")).to_contain_text("look_up_order")
            await screenshot(f"chat-{kind}")
        finally:
            server.should_exit = True
            await serving
