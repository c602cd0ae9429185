"""The console's list of runs, and a run's live page."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from flyte.ai.agents import LLMMessage
from playwright.async_api import expect

from flyteplugins.agents.core import Agent, Budget, Tokens, Worker, ask_user, tool
from flyteplugins.agents.core.adapter import Answer, Prompt, RunOptions, open_run
from flyteplugins.agents.core.web import User, _run_pages

MARKUP = "</pre><img src=x onerror=alert(1)>&amp;\"'"
bodies = {}


@pytest.fixture(autouse=True)
def patience():
    expect.set_options(timeout=60_000)
    yield
    expect.set_options(timeout=None)


async def support(name: str):
    return await bodies[name]()


@pytest.fixture
async def start(console):
    """Start a job that awaits `body()`, and give its id."""

    async def start(body, run_id="order-42", **options):
        bodies[run_id] = body
        return (await console.runs.start(support, {"name": run_id}, run_id=run_id, **options)).id

    async with Worker([support], drain=0):
        yield start
    bodies.clear()


async def speak(*turns, **options):
    """A run whose turns each stream their texts, and wait for their events."""
    async with open_run(sdk="bare", name="writer", input="Go.", options=RunOptions(**options)) as run:
        for pieces in turns:

            async def ask(pieces=pieces):
                for piece in pieces:
                    run.branch().text(piece) if isinstance(piece, str) else await piece.wait()
                text = "".join(piece for piece in pieces if isinstance(piece, str))
                return Answer(payload=None, text=text, tokens=Tokens(input_tokens=500_000, requests=1))

            answer = await run.branch().turn(Prompt(model="gpt-4.1"), ask)
        return run.finish(answer.text, None).output


async def call(function, args, prompt="Order 42 arrived broken.", requires_approval=False, **options):
    """A run that calls one tool, and then answers."""

    async def call_llm(model, system, messages, tools):
        raw = SimpleNamespace(usage=SimpleNamespace(prompt_tokens=2000, completion_tokens=100))
        if any(message["role"] == "assistant" for message in messages):
            return LLMMessage(content="All done.", tool_calls=[], raw=raw)
        return LLMMessage(content="", tool_calls=[{"id": "c", "name": function.__name__, "arguments": args}], raw=raw)

    tools = [tool(function, requires_approval=requires_approval)]
    return (
        await Agent(name="desk", model="gpt-4.1", call_llm=call_llm, tools=tools).run.aio(prompt, **options)
    ).summary


async def fail():
    raise ValueError("The warehouse is closed.")


def listed(page):
    return page.locator(".runs td:first-child a")


def status(page):
    return page.locator("#status")


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def test_list_filters_finds_and_pages(page, console, start, width, accessible, monkeypatch):
    monkeypatch.setattr(_run_pages, "_PAGE_SIZE", 3)
    await page.goto(console.url("/runs"))
    await expect(page.locator(".empty")).to_contain_text("flyte agents work")
    await accessible(f"runs-empty-{width}")
    for number in range(5):
        await speak(["Hello."], run_id=f"order-{number}", labels={"tenant": "acme" if number else "globex"})
    await page.goto(console.url("/run", id=await start(fail, "broken/1")))
    await expect(status(page)).to_have_text("failed")

    await page.get_by_role("link", name="Runs", exact=True).click()
    await expect(listed(page)).to_have_text(["broken/1", "order-4", "order-3"])
    await expect(page.locator(".runs tbody tr").last).to_contain_text(re.compile(r"\$1\.00\s+(just now|.* ago)"))
    await accessible(f"runs-{width}")
    await page.get_by_label("Status").select_option("failed")
    await press(page, "Filter")
    await expect(listed(page)).to_have_text(["broken/1"])
    await page.get_by_label("Status").select_option("finished")
    await page.get_by_label("Label").fill("tenant=acme")
    await press(page, "Filter")
    await page.get_by_role("link", name="Older runs").click()
    await expect(page).to_have_url(console.url("/runs", after="order-2", status="finished", label="tenant=acme"))
    await expect(listed(page)).to_have_text(["order-1"])
    await expect(page.get_by_role("link", name="Older runs")).to_have_count(0)

    await page.get_by_label("Label").fill("acme")
    await press(page, "Filter")
    await expect(page.get_by_label("Label")).to_have_accessible_description(re.compile("KEY=VALUE"))
    await expect(page.get_by_label("Label")).to_have_value("acme")
    for typed, problem in (("nothing", "No run has the id"), ("order", "ambiguous")):
        await page.get_by_label("Run id").fill(typed)
        await press(page, "Find")
        await expect(page.get_by_label("Run id")).to_have_accessible_description(re.compile(problem))
        await expect(page.get_by_label("Run id")).to_have_value(typed)
    await accessible(f"runs-problem-{width}")
    await page.get_by_label("Run id").fill("bro")
    await press(page, "Find")
    await expect(page.locator("h1")).to_have_text("broken/1")
    assert (await page.goto(console.url("/runs", status="lost"))).status == 400
    assert (await page.goto(console.url("/run", id="nothing"))).status == 404
    await expect(page.locator("main")).to_contain_text("No run has the id")


async def test_timeline_grows_and_keeps_its_state_through_a_lost_connection(page, console, start, width, accessible):
    first, second, third = (asyncio.Event() for _ in range(3))
    turns = [["Earlier."]] * 30 + [["Dear <b>customer</b>", first, ", sorry.", second], ["Goodbye\u202e", third]]
    await page.goto(console.url("/run", id=await start(lambda: speak(*turns))))
    draft = page.locator(".draft p")
    await expect(draft).to_have_text(["Dear <b>customer</b>"])
    await expect(page.locator(".fa-turn")).to_have_count(30)
    row = page.locator(".fa-turn > summary").nth(25)
    await row.click()
    top = (await row.bounding_box())["y"]
    assert await page.evaluate("scrollY") > 0

    await console.stop()
    await expect(page.locator("#connection")).to_contain_text("connection is lost")
    first.set()
    await console.start()
    await expect(draft).to_have_text("Dear <b>customer</b>, sorry.")
    await expect(page.locator("#connection")).to_be_empty()
    second.set()
    await expect(page.locator(".fa-turn").last).to_contain_text("Dear <b>customer</b>, sorry.")
    await expect(draft).to_have_text(["Goodbye\\u202e"])
    await expect(row).to_be_focused()
    await expect(page.locator(".fa-turn[open]")).to_have_count(1)
    assert (await row.bounding_box())["y"] == pytest.approx(top, abs=2)
    await accessible(f"run-live-{width}")
    third.set()
    await expect(page.locator("#output")).to_contain_text("Goodbye")
    await expect(draft).to_have_count(0)


async def test_recorded_events_do_not_draw_the_page_again(page, console, start):
    never = asyncio.Event()
    run_id = await start(lambda: speak(["One."], ["Two."], ["Three", never]))
    async for event in console.runs.watch(run_id):
        if event.data.get("text") == "Three":
            break
    await page.clock.install()
    await page.clock.pause_at("2100-01-01")  # No regular check is due, so only an event could cause a request.
    requests = []
    page.on("request", lambda request: requests.append(request.resource_type))
    await page.goto(console.url("/run", id=run_id))
    await expect(page.locator(".draft p")).to_have_text("Three")
    assert "fetch" not in requests
    async with page.expect_response(re.compile("seen=")) as check:
        await page.clock.run_for(3000)
    assert (await check.value).status == 204


async def test_waits_are_settled_on_the_page_of_their_run(page, console, start, width, accessible):
    refunds = []

    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Refunded."

    async def body():
        await call(refund, {"amount": 349}, requires_approval=True)
        return await ask_user("Anything else?")

    await page.goto(console.url("/run", id=await start(body, labels={"tenant": "acme"}, budget=Budget(cost=2))))
    await expect(page.locator("#waits")).to_contain_text("349")
    await expect(page.locator("#budget")).to_contain_text("$0.0048 of $2.00")
    await accessible(f"run-waiting-{width}")
    await press(page, "Approve")
    await page.locator("#waits").get_by_role("textbox", name=re.compile("answer", re.IGNORECASE)).fill("No, thanks.")
    await page.locator("#waits").get_by_role("button", name=re.compile("answer", re.IGNORECASE)).click()
    await expect(page.locator("#output")).to_contain_text("No, thanks.")
    assert refunds == [349]


async def test_cancel_asks_first_and_the_run_is_downloaded(page, console, start, width, accessible):
    await page.goto(console.url("/run", id=(run_id := await start(lambda: ask_user("Which depot?")))))
    await expect(status(page)).to_have_text("waiting")
    await page.get_by_text("Cancel…").click()
    await accessible(f"run-cancel-{width}")
    await page.get_by_text("No, keep it").click()
    await expect(page.get_by_text("Yes, cancel the run")).to_be_hidden()
    assert (await console.runs.get(run_id)).status == "waiting"
    await page.get_by_text("Cancel…").press("Enter")
    await page.get_by_label("Why").fill("A duplicate")
    await press(page, "Yes, cancel the run")
    await expect(page.locator("#cancelled")).to_have_text("This run was cancelled by the duty manager (A duplicate).")
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download").click()
    file = await download.value
    assert file.suggested_filename == "order-42.jsonl"
    assert (await file.path()).read_bytes() == await console.runs.export(run_id)


async def test_failed_job_says_why_and_is_retried_once(page, console, start, width, accessible):
    await page.goto(console.url("/run", id=(run_id := await start(fail))))
    await expect(page.locator("#ending p")).to_have_text("ValueError: The warehouse is closed.")
    await accessible(f"run-failed-{width}")
    bodies[run_id] = lambda: speak(["It is open again."])
    await press(page, "Retry")
    await expect(page.locator("#output")).to_contain_text("It is open again.")
    for action, problem in (("retry", "Only a failed job"), ("cancel", "had already finished")):
        stale = await page.request.post(console.url(f"/run/{action}", id=run_id))
        assert (stale.status, problem in await stale.text()) == (409, True)
    await expect(page.locator("#timeline header")).to_contain_text("2 attempts")


async def test_job_over_its_budget_is_retried_with_a_larger_one(page, console, start, width, accessible):
    run_id = await start(lambda: speak(["One."], ["Two."], ["Three."]), budget=Budget(cost=50, turns=2, key="acme"))
    await page.goto(console.url("/run", id=run_id))
    await expect(page.locator("#ending")).to_contain_text("ran out of budget")
    await expect(page.locator("#budget")).to_contain_text("2 of 2 turns")
    turns = page.get_by_role("textbox", name="Turns")
    await page.get_by_role("textbox", name="Cost").fill("50")
    for typed, problem in (("2", "Raise a limit"), ("many", "whole number")):
        await turns.fill(typed)
        await press(page, "Retry with this budget")
        await expect(turns).to_have_accessible_description(re.compile(problem))
        await expect(turns).to_have_value(typed)
    await accessible(f"run-budget-{width}")
    await turns.fill("5")
    await press(page, "Retry with this budget")
    await expect(page.locator("#output")).to_contain_text("Three.")
    assert (await console.runs.get(run_id)).budget == Budget(cost=50, turns=5, key="acme")


async def test_reader_sees_no_buttons(page, console, start, width):
    console.user = User(name="the auditor")
    for body, ending in ((fail, "failed"), (lambda: ask_user("Which depot?"), "waiting")):
        await page.goto(console.url("/run", id=await start(body, ending)))
        await expect(status(page)).to_have_text(ending)
        await expect(page.locator("button, .button, form")).to_have_count(0)
    await expect(page.locator("#waits")).to_contain_text("Which depot?")


async def test_markup_stays_text_and_a_job_shows_its_changed_files(page, console, start, world, width, accessible):
    folder, name = world.folder / "repo", MARKUP.replace("/", "")

    def write(text: str) -> str:
        (folder / name).write_text("A new line.\n")
        return f"result {MARKUP}"

    async def body():
        await call(write, {"text": f"argument {MARKUP}"}, f"prompt {MARKUP}", folder=folder)
        return {"note": f"output {MARKUP}"}

    await page.goto(console.url("/run", id=await start(body, f"id {MARKUP}#?", labels={"team": MARKUP})))
    await expect(page.locator("#output")).to_contain_text(f"output {MARKUP}")
    await expect(page.locator("img")).to_have_count(0)
    await page.goto(console.url("/runs"))
    await page.get_by_role("link", name=f"team={MARKUP}").click()
    await expect(page.get_by_label("Label")).to_have_value(f"team={MARKUP}")
    await expect(page.locator("img")).to_have_count(0)
    await listed(page).click()
    await expect(page.locator("h1")).to_have_text(f"id {MARKUP}#?")
    await expect(page.locator(".fa-files li")).to_have_text([name])
    for row in await page.locator(".fa-rows summary").all():
        await row.click()
    for text in (f"prompt {MARKUP}", "argument </pre><img src=x", f"result {MARKUP}", "+A new line."):
        await expect(page.locator("pre", has_text=text)).to_be_visible()
    await expect(page.locator("img")).to_have_count(0)
    await accessible(f"run-markup-{width}")


async def test_run_of_two_thousand_turns_opens_scrolls_and_grows(page, console, start, width):
    last = asyncio.Event()
    run_id = await start(lambda: speak(*([f"Turn {number}."] for number in range(2000)), ["The end", last]))
    async for event in console.runs.watch(run_id):
        if event.data.get("text") == "The end":
            break
    await page.goto(console.url("/run", id=run_id))
    await expect(page.locator(".fa-turn")).to_have_count(2000)
    # Each try of `expect` that finds nothing describes the whole page, which would keep a page this long busy.
    await page.locator(".draft p", has_text="The end").wait_for(timeout=60_000)
    await page.locator(".fa-turn > summary").last.click()
    text = page.locator(".fa-turn[open] pre")
    await text.scroll_into_view_if_needed()
    await expect(text).to_have_text("Turn 1999.")
    last.set()
    await expect(status(page)).to_have_text("finished")
    await expect(page.locator(".fa-turn")).to_have_count(2001)
    await expect(text).to_be_in_viewport()
