import asyncio
import contextlib
import datetime
import json
from typing import Literal
from unittest import mock

import pytest
from flyte.ai.agents import LLMMessage
from playwright.async_api import expect
from pydantic import BaseModel, Field

from flyteplugins.agents.core import Agent, JournalError, Runs, Worker, ask_user, tool
from flyteplugins.agents.core.web import User

pytestmark = pytest.mark.usefixtures("width")
expect.set_options(timeout=30_000)

REQUEST = "Order 42 arrived broken. I would like my money back."
MARKUP = "</textarea></title>\"'><img src=x><script>document.title = 'pwned'</script>"
acted = []


class Address(BaseModel):
    street: str
    postcode: str = Field(pattern=r"^\d{5}$")


class Offer(BaseModel):
    message: str = Field(description="The customer reads this.")
    days: int = Field(ge=1, le=30)
    discount: float
    free_shipping: bool
    carrier: Literal["post", "courier"]
    depot: Literal["Leeds", "Lyon", "Graz", "Porto", "Turku"]
    deliver_on: datetime.date
    address: Address
    tags: list[str]
    channels: list[Literal["mail", "phone"]]
    note: str | None = None
    extra: dict[str, int] | None = None


async def refund(order: str, amount: float, items: list[dict], notify: bool) -> str:
    acted.append(order)
    return "Refunded."


async def pay(invoice: str) -> str:
    acted.append(invoice)
    if len(acted) == 1:
        await asyncio.Event().wait()
    return "Paid."


async def call_once(name, request, function, arguments, **options):
    """Run an agent that calls one tool, and answers with that call's result."""

    async def call_llm(model, system, messages, tools):
        if messages[-1]["role"] == "tool":
            return LLMMessage(content=messages[-1]["content"], tool_calls=[])
        return LLMMessage(content="", tool_calls=[{"id": "c", "name": function.__name__, "arguments": arguments}])

    agent = Agent(name=name, model="gpt-4.1", call_llm=call_llm, tools=[tool(function, **options)])
    return (await agent.run.aio(request)).summary


async def refunds(request: str = REQUEST, order: str = "42") -> str:
    items = [{"name": "Teapot", "count": 1}, {"name": "Cup", "count": 4}]
    arguments = {"order": order, "amount": 349.5, "items": items, "notify": True}
    return await call_once("support", request, refund, arguments, requires_approval=True)


async def payments() -> str:
    return await call_once("payments", "Pay the glassworks.", pay, {"invoice": "INV-2081"}, retry_safe=False)


async def offers(ticket: str = "") -> Offer:
    return await ask_user("What shall we offer?", answer_type=Offer)


async def asks(prompt: str = "What shall I say?") -> str:
    return await ask_user(prompt)


async def hurried() -> None:
    with contextlib.suppress(TimeoutError):
        await ask_user("Quickly?", timeout=0)


JOBS = [refunds, payments, offers, asks, hurried]


@pytest.fixture(autouse=True)
def _nothing_has_acted():
    acted.clear()


async def start(job, run_id="run", labels=None, **inputs):
    """Run a job until it waits, and return the wait."""
    await Runs().start(job, inputs, run_id=run_id, labels=labels)
    if job is payments:
        async with Worker(JOBS, drain=0):
            while "INV-2081" not in acted:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    await Worker(JOBS).run_due()
    [wait] = await Runs().waits(run_id=run_id)
    return wait


async def result(run_id="run"):
    await Worker(JOBS).run_due()
    return await Runs().result(run_id, timeout=0)


def button(within, name):
    return within.get_by_role("button", name=name)


async def test_inbox_shows_each_kind_of_wait_oldest_first(page, console, accessible, width):
    await start(payments, "invoice-2081")
    await start(refunds, "refund-42", {"team": "support"})
    await start(offers, "late-57", ticket="Order 57 is late.")
    await page.goto(console.url())

    cards = page.get_by_role("article")
    titles = ["Did pay take effect?", "support wants to call refund", "What shall we offer?"]
    await expect(cards.locator("h2")).to_have_text(titles)
    await expect(cards.locator(".request")).to_contain_text(["Pay the glassworks.", REQUEST, "Order 57 is late."])
    shown = await cards.nth(1).locator(".arguments").inner_text()
    assert " ".join(shown.split()) == "order 42 amount 349.5 items name Teapot count 1 name Cup count 4 notify yes"
    await accessible(f"inbox-{width}")
    await page.get_by_role("link", name="refund-42").click()
    await expect(page).to_have_url(console.url("/run", id="refund-42"))


async def test_double_click_approves_once_and_spares_the_next_wait(page, console, accessible, width):
    await start(refunds)
    other = await start(refunds, "other", order="43")
    await page.goto(console.url())
    await button(page, "Approve").first.scroll_into_view_if_needed()
    box = await button(page, "Approve").first.bounding_box()
    spot = (box["x"] + 20, box["y"] + 20)

    await page.mouse.dblclick(*spot)
    await expect(page.locator(".notice")).to_have_text("Approved by the duty manager.")
    await page.mouse.click(*spot)
    await expect(page.locator("#summary")).to_contain_text("1 request waiting")
    await accessible(f"inbox-approved-{width}")
    assert (await result(), acted, await console.runs.waits()) == ("Refunded.", ["42"], [other])


async def test_denial_by_keyboard_gives_the_model_its_reason(page, console):
    await start(refunds)
    await page.goto(console.url())
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab"):  # The skip link, the run's link, Approve, and the reason.
        await page.keyboard.press(key)
    await page.keyboard.type("Outside the warranty")
    await page.keyboard.press("Enter")

    await expect(page.locator(".notice")).to_have_text("Denied by the duty manager. Reason: Outside the warranty")
    await expect(page.locator(".notice")).to_be_focused()
    assert "Outside the warranty" in await result()
    assert acted == []


async def test_wrong_answer_keeps_what_was_typed_and_can_be_corrected(page, console, accessible, width):
    await start(offers)
    await page.goto(console.url())
    typed = {"Message": MARKUP, "Days": "45", "Discount": "a tenth", "Deliver On": "2031-02-03", "Street": "1 Quay"}
    typed |= {"Postcode": "ABC", "Item 1": "late", "Extra": '{"points": "many"}'}
    for label, text in typed.items():
        await page.get_by_label(label).fill(text)
    await page.get_by_label("courier").check()
    await page.get_by_label("phone").check()
    await page.get_by_label("Depot").select_option("Graz")
    await button(page, "Add an item").press("Enter")
    await expect(page.get_by_label("Item 2")).to_be_focused()
    await page.keyboard.type("loyal")
    await page.keyboard.press("Enter")

    await expect(page.get_by_label("Days")).to_be_focused()
    problems = {
        "Days": "Enter a number that is at most 30.",
        "Discount": "Enter a number, such as 12.5.",
        "Yes": "Choose one.",
        "Postcode": "This must match the pattern",
        "Extra": "At points: 'many' is not of type 'integer'.",
    }
    for label, problem in problems.items():
        notes = await page.get_by_label(label).get_attribute("aria-describedby")
        await expect(page.locator(f"[id='{notes}']")).to_contain_text(problem)
    await expect(page.locator(".problem")).to_have_count(len(problems))
    for label, text in typed.items():
        await expect(page.get_by_label(label)).to_have_value(text)
    await accessible(f"inbox-wrong-{width}")

    for label, text in {"Days": "14", "Discount": "7.5", "Postcode": "80100", "Extra": '{"points": 3}'}.items():
        await page.get_by_label(label).fill(text)
    await page.get_by_role("radio", name="No").check()
    await button(page, "Send answer").click()
    await expect(page.locator(".notice")).to_have_text("Answered by the duty manager.")
    await expect(page.get_by_label("Days")).to_be_disabled()
    await accessible(f"inbox-answered-{width}")
    assert await result() == {
        "message": MARKUP,
        "days": 14,
        "discount": 7.5,
        "free_shipping": False,
        "carrier": "courier",
        "depot": "Graz",
        "deliver_on": "2031-02-03",
        "address": {"street": "1 Quay", "postcode": "80100"},
        "tags": ["late", "loyal"],
        "channels": ["phone"],
        "note": None,
        "extra": {"points": 3},
    }


async def test_outcome_is_resolved_with_a_result(page, console, accessible):
    await start(payments)
    await page.goto(console.url())
    await button(page, "It took effect").click()
    await expect(page.locator(".problem")).to_contain_text("Say what happened")
    await accessible()
    await page.keyboard.type("Paid on Monday.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".notice")).to_have_text("Resolved by the duty manager.")
    assert (await result(), acted) == ("Paid on Monday.", ["INV-2081"])


async def test_outcome_is_resolved_by_running_the_call_again(page, console):
    await start(payments)
    await page.goto(console.url())
    await button(page, "run it again").click()
    await expect(page.locator(".notice")).to_have_text("Resolved by the duty manager.")
    assert (await result(), acted) == ("Paid.", ["INV-2081"] * 2)


async def test_stale_page_says_who_decided_and_changes_nothing(page, console):
    approval, question = await start(refunds), await start(asks, "question")
    await page.goto(console.url())
    await page.route(console.url(), lambda route: route.abort())  # The page cannot refresh itself.
    await console.runs.deny(approval.id, by="the auditor")
    await console.runs.answer(question.id, "Sorry.", by="the auditor")
    await result()

    await button(page, "Approve").click()
    await button(page, "Send answer").click()
    said = ["Already denied by the auditor", "Already answered by the auditor"]
    await expect(page.locator(".notice")).to_contain_text(said)
    assert (acted, await result("question")) == ([], "Sorry.")


async def test_inbox_refreshes_without_disturbing_what_is_typed(page, console):
    approval = await start(refunds)
    await start(asks, "cancelled", prompt="Is anybody there?")
    await start(asks, "question")
    await page.goto(console.url())
    await page.get_by_label("Your answer").last.click()
    await page.keyboard.type("We are ")

    await console.runs.approve(approval.id, by="the auditor")
    await console.runs.cancel("cancelled")
    await start(refunds, "new", order="43")
    await expect(page.get_by_role("article")).to_have_count(4)
    await expect(page.locator(".notice")).to_contain_text(["Approved by the auditor", "No run is waiting for this"])
    await expect(button(page, "Approve")).to_have_count(1)
    await page.keyboard.type("sorry.")
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.locator(".notice").last).to_have_text("Answered by the duty manager.")
    assert await result("question") == "We are sorry."


async def test_lost_connection_shows_and_heals(page, console, accessible, width):
    await start(asks)
    await page.goto(console.url())
    await console.stop()
    await expect(page.locator("#connection")).to_contain_text("The connection is lost")
    await page.get_by_label("Your answer").fill("Sorry.")
    await button(page, "Send answer").click()
    await expect(page.get_by_role("alert")).to_contain_text("The server did not answer")
    await accessible(f"inbox-lost-{width}")

    await console.start()
    await expect(page.locator("#connection")).to_be_empty()
    await button(page, "Send answer").click()
    await expect(page.locator(".notice")).to_have_text("Answered by the duty manager.")
    assert await result() == "Sorry."


async def test_store_that_is_down_gives_a_message_and_keeps_the_form(page, console):
    wait = await start(refunds)
    await page.goto(console.url())
    down = mock.AsyncMock(side_effect=JournalError("The disk is gone."))
    with mock.patch.multiple(console.runs, waits=down, deny=down):
        await page.get_by_label("Reason to deny").fill("Too late")
        await button(page, "Deny").click()
        await expect(page.get_by_role("alert")).to_contain_text("The store of runs cannot be read")
        await expect(page.locator("#connection")).to_contain_text("The store of runs cannot be read")
    await expect(page.locator("#connection")).to_be_empty()
    await expect(page.get_by_label("Reason to deny")).to_have_value("Too late")
    assert await console.runs.waits() == [wait]


async def test_reader_sees_the_waits_in_scope_and_no_buttons(page, console, accessible):
    await start(refunds, labels={"tenant": "acme"})
    await start(asks, "question", {"tenant": "acme"})
    hidden = await start(asks, "hidden", {"tenant": "other"})
    await console.runs.answer(hidden.id, "No.", by="the auditor")
    console.user = User(name="a guest", labels={"tenant": "acme"})
    await page.goto(console.url())
    await expect(page.locator(".request")).to_contain_text([REQUEST])
    await expect(page.get_by_role("article")).to_have_count(2)
    await expect(page.locator("button, input, textarea")).to_have_count(0)
    await accessible()

    for wait_id in (hidden.id, "abc123"):
        assert (await page.goto(console.url(wait=wait_id))).status == 404
        await expect(page.locator("#error")).to_contain_text(f"No request has the id '{wait_id}'")
    await accessible()


async def test_markup_stays_text(page, console, accessible):
    await start(refunds, f"a/{MARKUP}", {"note": MARKUP}, request=MARKUP, order=f"{MARKUP}\u202e24\x1b")
    await page.goto(console.url())
    await start(asks, prompt=MARKUP)  # This one arrives with a refresh.

    await expect(page.locator("h2").last).to_have_text(MARKUP)
    card = page.get_by_role("article").first
    await expect(card.locator(".request")).to_have_text(MARKUP)
    await expect(card.locator(".arguments dd").first).to_have_text(rf"{MARKUP}\u202e24\x1b")
    await expect(card.locator(".label")).to_have_text(f"note={MARKUP}")
    await expect(card.get_by_role("link")).to_have_text(f"a/{MARKUP}")
    await expect(card.get_by_role("link")).to_have_js_property("href", console.url("/run", id=f"a/{MARKUP}"))
    await card.get_by_label("Reason to deny").fill(MARKUP)
    await button(card, "Deny").click()
    await expect(card.locator(".notice")).to_contain_text(MARKUP)
    await expect(page.locator("img, body script")).to_have_count(0)
    await accessible()


async def test_long_arguments_are_shown_whole(page, console, accessible):
    order = json.dumps(list(range(600)), separators=(",", ":"))
    await start(refunds, request=f"{'Please. ' * 200}The end.", order=order)
    await page.goto(console.url())
    await expect(page.get_by_text(order)).to_be_visible()
    await page.get_by_text("Show the whole request").press("Enter")
    await expect(page.get_by_text("The end.")).to_be_visible()
    await accessible()


async def test_many_waits_are_paged_and_none_is_skipped(page, console):
    for number in range(23):
        await console.runs.start(asks, {"prompt": f"Question {number}"})
    await Worker(JOBS).run_due()
    waits = await console.runs.waits()
    await page.goto(console.url())
    await expect(page.locator("article h2")).to_have_text([wait.prompt for wait in waits[:20]])
    await expect(page.locator("#summary")).to_have_text("23 requests waiting, oldest first. Showing 1 to 20.")

    await page.get_by_role("link", name="Next page").click()
    await expect(page.locator("article h2")).to_have_text([wait.prompt for wait in waits[20:]])
    await console.runs.answer(waits[19].id, "Done.")
    await page.reload()
    await expect(page.locator("article h2")).to_have_text([wait.prompt for wait in waits[20:]])


async def test_empty_inbox_says_how_to_get_a_first_run(page, console, accessible, width):
    await page.goto(console.url())
    await expect(page.locator(".empty")).to_contain_text("requires_approval=True")
    await accessible(f"inbox-empty-{width}")
    await start(refunds)
    await expect(page.locator(".empty")).to_have_count(0)
    await button(page, "Approve").click()
    await expect(page.locator(".empty")).to_contain_text("Nothing is waiting for you")


async def test_forms_work_without_the_script(page, console):
    await start(refunds)
    await page.route("**/console.js", lambda route: route.abort())
    await page.goto(console.url())
    await button(page, "Approve").click()
    await expect(page.locator(".notice")).to_have_text("Approved by the duty manager.")
    await page.reload()
    await expect(page.locator(".notice")).to_contain_text("Already approved by the duty manager")
    assert (await result(), acted) == ("Refunded.", ["42"])


async def test_expired_request_is_not_put_down_to_a_person(page, console):
    await console.runs.start(hurried, {}, run_id="run")
    await Worker(JOBS).run_due()
    [wait_id] = [event.data["id"] async for event in console.runs.watch("run") if event.type == "question"]
    await page.goto(console.url(wait=wait_id))
    await expect(page.locator(".notice")).to_have_text("This request expired before anybody settled it.")
