import asyncio
from types import SimpleNamespace

import pytest
from flyte.ai.agents import LLMMessage
from playwright.async_api import expect

from flyteplugins.agents.core import Agent, fan_out, tool
from flyteplugins.agents.core.testing import World, _ledger

SNIPPET = """\
import asyncio
stock = await asyncio.gather(*[check_stock(depot) for depot in ["Leeds", "Lyon", "Graz"]])
max(stock)"""


def scripted(*turns):
    """A model that says these things in turn, and takes its time."""

    async def call_llm(model, system, messages, tools):
        said = turns[turn := sum(message["role"] == "assistant" for message in messages)]
        await asyncio.sleep(0.25 + 0.1 * (turn % 3))
        raw = SimpleNamespace(usage=SimpleNamespace(prompt_tokens=2140 + 780 * turn, completion_tokens=95 + 31 * turn))
        calls = [] if isinstance(said, str) else [{"id": "c", "name": said[0], "arguments": said[1]}]
        return LLMMessage(content="" if calls else said, tool_calls=calls, raw=raw)

    return call_llm


async def look_up_order(order: str) -> dict:
    return await asyncio.sleep(0.15, {"order": order, "item": "Espresso machine", "total": 349.0, "paid_by": "card"})


async def check_stock(depot: str) -> int:
    return await asyncio.sleep(len(depot) / 20, 0)


async def ask_warehouse(question: str) -> str:
    model = scripted(("run_code", {"code": SNIPPET}), "No depot has one left.")
    agent = Agent(name="warehouse", model="gpt-4.1-mini", call_llm=model, tools=[check_stock], code_mode=True)
    return (await agent.run.aio(question)).summary


async def refund(order: str, amount: float) -> str:
    return await asyncio.sleep(0.3, f"Refunded {amount:.2f} to the card of order {order}.")


async def send_mail(to: str, text: str) -> str:
    await _ledger.act_async("send_mail")
    return await asyncio.sleep(0.2, "Sent.")


@pytest.fixture
def world(tmp_path):
    with World(None, tmp_path / "world") as world:
        yield world


async def open_report(page, world, run_id):
    await world.command("report", run_id, "--output", str(file := world.folder / "report.html"))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    await page.goto(file.as_uri())
    assert requests == [file.as_uri()]


async def test_step_of_a_resumed_run_expands(page, screenshot, world):
    model = scripted(
        ("look_up_order", {"order": "1042"}),
        ("ask_warehouse", {"question": "Can we replace the espresso machine?"}),
        ("refund", {"order": "1042", "amount": 349}),
        ("send_mail", {"to": "customer@example.com", "text": "We have refunded your order."}),
        "No replacement was in stock, so I refunded order 1042 and told the customer.",
    )
    tools = [look_up_order, ask_warehouse, tool(refund, requires_approval=True), send_mail]
    agent = Agent(
        name="support", model="claude-sonnet-4-6", call_llm=model, tools=tools, approval_callback=lambda *_: True
    )
    await world.crash(0, agent.run.aio("Order 1042 arrived broken. Replace it, or refund it.", run_id="order-1042"))
    await agent.run.aio("Order 1042 arrived broken. Replace it, or refund it.", run_id="order-1042")

    await open_report(page, world, "order-1042")
    result = page.get_by_text("Refunded 349.00 to the card")
    await expect(result).to_be_hidden()
    await page.locator(".fa-tool > summary", has_text="amount: 349").click()
    await expect(result).to_be_visible()
    await expect(page.locator(".fa-saved")).to_contain_text("6 turns, 7 calls")
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        await screenshot(f"report-{scheme}", full_page=True)


async def test_two_thousand_hostile_steps_stay_text(page, world):
    def echo(element_id: int) -> str:
        return f"</pre><script>document.title = 'pwned'</script><img src=x>{element_id}"

    await fan_out(echo, range(2000), run_id="many")
    await open_report(page, world, "many")
    await page.locator(".fa-tool > summary").last.click()
    await expect(page.locator("pre", has_text="<img src=x>1999")).to_be_visible()
    assert (await page.locator("script, img").count(), await page.locator(".fa-tool").count()) == (0, 2000)
