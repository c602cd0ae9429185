"""The console's API, and who may do what."""

import asyncio
import contextlib
import json
import re
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import httpx
import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from pydantic import Field

from flyteplugins.agents.core import Budget, ConfigError, JournalError, Runs, ask_user
from flyteplugins.agents.core._errors import UnreadableRunError
from flyteplugins.agents.core.testing import clean_environment
from flyteplugins.agents.core.web import User, _access, _local, _stream, create_app

INITECH = {"tenant": "initech"}
USERS = {
    "manager": User("the manager", INITECH, can_decide=True),
    "reader": User("the auditor", INITECH),
    "stranger": User("the other tenant", {"tenant": "globex"}, can_decide=True),
    "operator": User("the operator", can_decide=True),
}


def console():
    return create_app(Runs(), authenticate=lambda request: USERS.get(request.headers.get("x-user")))


def client(user="manager", app=None):
    """A client of a new replica, which is mounted under a path."""
    (outer := FastAPI()).mount("/ops/agents", app or console())
    transport = httpx.ASGITransport(outer, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://desk/ops/agents", headers={"x-user": user})


@pytest.fixture
def refunding(jobs, desk):
    """Starts a job of the tenant initech, and returns its request for approval."""

    async def start(run_id="ticket-7"):
        agent = desk(jobs.tool("refund", requires_approval=True))
        await jobs.start(lambda: jobs.ask(agent, "A secret of initech."), run_id=run_id, labels=INITECH)
        await jobs.worker().run_due()
        return (await Runs().waits(run_id=run_id))[0]

    return start


def events_in(text):
    messages = [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.split("\r\n\r\n") if block]
    return [(message["id"], json.loads(message["data"])) for message in messages if "data" in message]


# Every route

# What a reader of the run's scope and a user of another scope get, by the dependency that is the route's rule.
RULES = {
    _access.decidable_wait: (403, 404),
    _access.changeable_run: (403, 404),
    _access.visible_run: (200, 404),
    _access.signed_in: (200, 200),
}
LISTS = {"/", "/runs", "/api/runs", "/api/waits", "/openapi.json"}


def rule_of(route):
    """A route that changes something needs a rule that says so. One with no run or wait must be a known list."""
    declared = {dependency.call for dependency in route.dependant.dependencies}
    rule = next((rule for rule in RULES if rule in declared), None)
    if route.methods != {"GET"}:
        assert rule in (_access.decidable_wait, _access.changeable_run), f"{route.path} has no rule for changes."
    assert rule is not _access.signed_in or route.path in LISTS, f"{route.path} has no rule."
    return RULES[rule]


async def walk(app, wait):
    """Ask every route as nobody, as a reader and as another tenant. Return how many there are."""
    routes = [route for route in iter_route_contexts(app.routes) if not f"{route.path}/".startswith("/static/")]
    for route in routes:
        assert getattr(route, "dependant", None), f"{route.path} has no rule."
        (method,), (for_reader, for_stranger) = route.methods, rule_of(route)
        id = wait.id if "/waits/" in route.path else wait.run_id
        path = route.path.replace("{id:path}", id).replace("{id}", id)
        for user, expected in [("nobody", 401), ("reader", for_reader), ("stranger", for_stranger)]:
            response = await client(user, app).request(method, path, params={"id": id})
            assert response.status_code == expected, (user, method, route.path, response.text)
            if user != "reader":
                secrets = {"initech", wait.id, wait.run_id} - {id}
                assert not [secret for secret in secrets if secret in response.text], (user, route.path)
        if method != "GET":
            for header in ({"origin": "http://elsewhere"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
                response = await client("manager", app).post(path, params={"id": id}, headers=header)
                assert response.status_code == 403, (header, route.path)
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
    return len(routes)


async def test_every_route_checks_its_user(refunding, runs, jobs, monkeypatch):
    monkeypatch.setattr(_stream, "_LONGEST_STREAM_SECONDS", 0)
    wait = await refunding()
    assert await walk(console(), wait) >= 20
    assert ((await runs.get("ticket-7")).status, await runs.waits(), jobs.ran) == ("waiting", [wait], [])


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_route_without_a_rule_fails_the_walk(refunding, monkeypatch, method):
    monkeypatch.setattr(_stream, "_LONGEST_STREAM_SECONDS", 0)

    async def everything(viewer: _access.Reader):
        return await viewer.runs.list()

    (app := console()).add_api_route("/api/everything", everything, methods=[method])
    with pytest.raises(AssertionError, match="/api/everything has no rule"):
        await walk(app, await refunding())


# Deciding


@pytest.mark.usefixtures("either_store")
async def test_two_replicas_make_one_decision(refunding, runs, jobs):
    wait = await refunding()
    (listed,) = (await client().get("/api/waits")).json()
    assert (listed["id"], listed["tool"], listed["args"]) == (wait.id, "refund", {"text": "A secret of initech."})
    answers = await asyncio.gather(*(client().post(f"/api/waits/{wait.id}/approve") for _ in range(2)))
    assert sorted(answer.status_code for answer in answers) == [200, 409]
    await jobs.worker().run_due()

    late = await client().post(f"/api/waits/{wait.id}/deny", json={"reason": "No."})
    assert (late.status_code, "already approved by the manager" in late.json()["detail"]) == (409, True)
    assert (await client("stranger").post(f"/api/waits/{wait.id}/deny")).status_code == 404
    assert (jobs.ran, (await client().get("/api/runs/ticket-7")).json()["status"]) == (["refund"], "finished")


async def test_request_cannot_say_who_decided(refunding, runs):
    wait = await refunding()
    response = await client().post(f"/api/waits/{wait.id}/approve", json={"by": "the director"})
    assert (response.status_code, await runs.waits()) == (422, [wait])
    own_page = {"origin": "http://desk"}
    assert (await client().post(f"/api/waits/{wait.id}/deny", json={"reason": "No."}, headers=own_page)).is_success
    assert "denied by the manager: No." in await runs.report("ticket-7")


async def test_wrong_answer_leaves_the_question_open(runs, jobs):
    await jobs.start(lambda: ask_user("How many?", answer_type=int), run_id="q", labels=INITECH)
    await jobs.worker().run_due()
    (wait,) = await runs.waits()
    for body, problem in [({"value": "many"}, "still open"), ({}, "body.value: Field required")]:
        response = await client().post(f"/api/waits/{wait.id}/answer", json=body)
        assert (response.status_code, problem in response.json()["detail"]) == (422, True)
    await client().post(f"/api/waits/{wait.id}/answer", json={"value": 3})
    await jobs.worker().run_due()
    assert await runs.result("q") == 3


AMOUNT = Annotated[Decimal, Field(gt=0, le=100)]


@pytest.mark.parametrize(
    ("answer_type", "wrong", "problem", "right", "result"),
    [
        (AMOUNT, "500", "Enter a number that is at most 100", "12.50", "Decimal('12.50')"),
        (AMOUNT | None, "12,50", "Enter a number, such as", "", "None"),
        (Annotated[float, Field(multiple_of=0.01)], "19.995", "Enter a multiple of 0.01", "19.99", "19.99"),
        (Annotated[str, Field(pattern=r"^\p{L}+$")], "", "Fill this in", "é", "'é'"),
        (dict[str, int], "3", "additionalProperties", '{"cups": 3}', "{'cups': 3}"),
    ],
)
async def test_form_refuses_a_wrong_answer_and_takes_a_right_one(
    runs, jobs, answer_type, wrong, problem, right, result
):
    async def ask():
        return repr(await ask_user("Which?", answer_type=answer_type))

    await jobs.start(ask, run_id="q", labels=INITECH)
    await jobs.worker().run_due()
    (wait,) = await runs.waits()
    page = await client().post(f"/waits/{wait.id}/answer", data={"answer": wrong})
    assert (page.status_code, problem in page.text, wrong in page.text) == (422, True, True)
    assert (await client().post(f"/waits/{wait.id}/answer", data={"answer": right})).status_code == 200
    await jobs.worker().run_due()
    assert await runs.result("q", timeout=0) == result


async def test_unknown_outcome_is_resolved_with_a_result_that_may_be_null(runs, jobs, desk):
    slow = jobs.slow_tool("pay", retry_safe=False)
    await jobs.start(lambda: jobs.ask(desk(slow.tool)), run_id="pay", labels=INITECH)
    async with jobs.worker(drain=0):
        await slow.started.wait()
    await jobs.worker().run_due()
    (wait,) = await runs.waits()
    for body, status in [({}, 422), ({"result": 1, "retry": True}, 422), ({"result": None}, 200)]:
        assert (await client().post(f"/api/waits/{wait.id}/resolve", json=body)).status_code == status
    await jobs.worker().run_due()
    assert ((await runs.get("pay")).status, jobs.ran) == ("finished", [])


async def test_failed_job_is_retried_and_a_cancelled_one_is_not(runs, jobs):
    async def broken():
        raise ValueError("A bug.")

    await jobs.start(broken, run_id="bug", labels=INITECH, budget=Budget(turns=1, key="initech"))
    assert (await client().post("/api/runs/bug/retry")).status_code == 409
    await jobs.worker().run_due()
    for budget, status in [({"turns": -1}, 422), ({"turns": 9, "key": "globex"}, 403), ({"turns": 9}, 200)]:
        assert (await client().post("/api/runs/bug/retry", json={"budget": budget})).status_code == status
    assert (await runs.get("bug")).budget == Budget(turns=9, key="initech")
    assert (await client().post("/api/runs/bug/cancel", json={"reason": "Stop."})).json()["status"] == "cancelled"
    response = await client().post("/api/runs/bug/retry")
    assert (response.status_code, "cancelled by the manager (Stop.)" in response.json()["detail"]) == (409, True)


# Reading


@pytest.mark.parametrize("run_id", ["a/b", "a/events", "a/cancel", "50% <b>?#é", "/"])
async def test_id_may_hold_any_printable_text(jobs, run_id):
    await jobs.start(lambda: asyncio.sleep(0), run_id=run_id, labels=INITECH)
    path = f"/api/runs/{quote(run_id, safe='')}"
    assert (await client().get(path)).json()["id"] == run_id
    assert (await client().post(f"{path}/cancel")).json()["status"] == "cancelled"


async def test_list_is_filtered_paged_and_scoped(jobs):
    for number, tenant in enumerate(["initech", "globex", "initech", "initech"]):
        await jobs.start(None, run_id=f"r{number}", labels={"tenant": tenant, "odd": str(number % 2)})
        await asyncio.sleep(0.002)

    async def ids(query, user="manager"):
        response = await client(user).get(f"/api/runs?{query}")
        return [run["id"] for run in response.json()] if response.is_success else response.status_code

    assert await ids("status=&label=&after=") == ["r3", "r2", "r0"]
    assert await ids("limit=2", "operator") == ["r3", "r2"]
    assert await ids("limit=1&after=r2&status=queued") == ["r0"]
    assert [await ids(query) for query in ("label=odd=1", "label=tenant=globex", "after=r1")] == [["r3"], [], 404]
    assert [await ids(query) for query in ("limit=1001", "status=lost", "label=odd")] == [422] * 3


async def test_text_with_no_utf8_form_is_served(jobs, desk):
    await jobs.start(lambda: jobs.ask(desk(), "half \ud83d"), run_id="r", labels=INITECH)
    await jobs.worker().run_due()
    assert "half" in (await client().get("/api/runs/r")).json()["output"]
    assert events_in((await client().get("/api/runs/r/events")).text)[-1][1]["type"] == "agent_end"


async def test_no_key_is_left_out(jobs):
    async def report():
        return {"_salary": 1}

    await jobs.start(report, run_id="r", labels=INITECH | {"_sample": "a"})
    await jobs.worker().run_due()
    run = (await client().get("/api/runs/r")).json()
    assert (run["labels"]["_sample"], run["output"]) == ("a", {"_salary": 1})
    _, end = events_in((await client().get("/api/runs/r/events")).text)[-1]
    assert end["data"]["result"]["output"] == {"_salary": 1}


@pytest.mark.parametrize("kept", ["", "/proxy"])
@pytest.mark.parametrize("mount", ["", "/agents"])
async def test_console_works_behind_a_proxy_whether_or_not_the_path_keeps_its_prefix(refunding, kept, mount):
    wait, app = await refunding(), console()
    if mount:
        (outer := FastAPI()).mount(mount, app)
        app = outer
    app.root_path = "/proxy"
    transport, headers = httpx.ASGITransport(app), {"x-user": "manager"}
    async with httpx.AsyncClient(transport=transport, base_url=f"http://desk{kept}", headers=headers) as http:
        links = re.findall(r'(?:href|src)="(/[^"]*)"', (await http.get(f"{mount}/")).text)
        assert f"/proxy{mount}/static/console.css" in links
        for link in links:
            assert (await http.get(link.removeprefix("/proxy"))).status_code == 200, link
        assert "No run has" in (await http.get(f"{mount}/api/runs/none")).json()["detail"]
        assert (await http.post(f"{mount}/api/waits/{wait.id}/approve")).status_code == 200


async def test_openapi_document_describes_the_api_at_its_mount_path():
    document = (await client().get("/openapi.json")).json()
    assert (document["servers"], len(document["paths"])) == ([{"url": "/ops/agents"}], 10)
    assert {"id", "status", "cost", "waits"} <= document["components"]["schemas"]["RunInfo"]["properties"].keys()


@pytest.mark.usefixtures("either_store")
async def test_events_go_on_from_any_cursor_on_another_replica(refunding, runs, jobs):
    await runs.approve((await refunding()).id)
    await jobs.worker().run_due()
    events = events_in((await client().get("/api/runs/ticket-7/events")).text)
    assert [event["type"] for _, event in events] == [event.type async for event in runs.watch("ticket-7")]

    async def after(cursor):
        return await client().get("/api/runs/ticket-7/events", headers={"last-event-id": cursor})

    for place in (0, len(events) // 2):
        assert [one for _, one in events_in((await after(events[place][0])).text)] == [
            one for _, one in events[place + 1 :]
        ]
    assert [(await after(cursor)).status_code for cursor in (events[-1][0], "no cursor")] == [204, 422]


# Limits and faults


async def test_large_body_is_refused_however_it_is_sent(refunding, runs):
    wait, body = await refunding(), json.dumps({"reason": "x" * 2**20}).encode()

    async def in_pieces():
        yield body

    for content in (body, in_pieces()):
        headers = {"content-type": "application/json"}
        response = await client().post(f"/api/waits/{wait.id}/deny", content=content, headers=headers)
        assert (response.status_code, "1 MiB" in response.json()["detail"]) == (413, True)
    page = await client().post(f"/waits/{wait.id}/deny", data={"reason": "x" * 2**20})
    assert (page.status_code, 'id="error">This request is larger than 1 MiB' in page.text) == (413, True)
    assert await runs.waits() == [wait]


async def test_json_that_is_sent_as_a_form_is_refused_with_the_header_to_send(refunding):
    headers = {"content-type": "application/x-www-form-urlencoded"}  # As `curl -d` sends it.
    response = await client().post(f"/api/waits/{(await refunding()).id}/deny", content="{}", headers=headers)
    assert (response.status_code, "Content-Type: application/json" in response.json()["detail"]) == (422, True)


@pytest.mark.parametrize("path", ["/run?id=r", "/api/runs/r"])
async def test_damaged_run_is_not_taken_for_a_store_that_is_down(monkeypatch, path):
    async def damaged(*_):
        raise UnreadableRunError("s3://private/bucket/r is damaged.")

    monkeypatch.setattr(Runs, "get", damaged)
    response = await client().get(path)
    assert (response.status_code, "run is damaged" in response.text, "private" in response.text) == (500, True, False)


@pytest.mark.parametrize("path", ["/", "/runs", "/api/runs"])
async def test_store_that_is_down_gives_a_message(monkeypatch, path):
    async def down(*_, **__):
        raise JournalError("s3://private/bucket refuses the connection.")

    monkeypatch.setattr(Runs, "list", down)
    monkeypatch.setattr(Runs, "waits", down)
    response = await client().get(path)
    assert (response.status_code, "store of runs" in response.text, "private" in response.text) == (503, True, False)


@pytest.mark.parametrize("authenticate", [lambda _: True, lambda _: User("the manager", {"tenant": None}, True)])
async def test_wrong_user_lets_nobody_in(authenticate):
    response = await client(app=create_app(Runs(), authenticate=authenticate)).get("/api/runs")
    assert (response.status_code, "Traceback" in response.text) == (500, False)


def test_there_is_no_console_without_authenticate():
    with pytest.raises(ConfigError, match="authenticate= takes"):
        create_app(Runs(), authenticate=None)


@contextlib.asynccontextmanager
async def served():
    """A client of the local console, over a real connection."""
    links = asyncio.Queue()
    serving = asyncio.ensure_future(_local.serve(Runs(), port=0, announce=links.put_nowait))
    base, _, token = (await links.get()).partition("/?token=")
    async with httpx.AsyncClient(base_url=base, headers={"authorization": f"Bearer {token}"}, timeout=60) as http:
        yield http
    serving.cancel()
    await asyncio.wait([serving])


async def test_streams_are_live_and_capped_and_an_idle_one_holds_no_run_back(refunding, runs, jobs, monkeypatch):
    monkeypatch.setattr(_stream, "MAX_STREAMS", 1)
    wait, path = await refunding(), "/api/runs/ticket-7/events"

    async def has_room():
        async with http.stream("GET", path) as response:
            return response.status_code == 200

    async with served() as http:
        async with http.stream("GET", path):
            assert (await http.get(path)).status_code == 503
        await jobs.until(has_room)  # A client that has gone frees its place.
        monkeypatch.setattr(_stream, "MAX_STREAMS", 2)
        async with http.stream("GET", path) as unread:
            await http.post(f"/api/waits/{wait.id}/approve")
            await jobs.worker().run_due()
            assert (await runs.get("ticket-7")).status == "finished"
            assert "tool_end" in [event["type"] for _, event in events_in((await unread.aread()).decode())]


@pytest.mark.exhaustive
async def test_ui_command_lets_in_only_its_token_on_its_own_host(tmp_path):
    command = (Path(sys.executable).with_name("flyte"), "agents", "ui", "--port=0", f"--store={tmp_path / 'store'}")
    process = await asyncio.create_subprocess_exec(
        *command, env=clean_environment(tmp_path), cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )
    try:
        link = (await process.stdout.readline()).decode().split()[-1]
        base, _, token = link.partition("/?token=")
        async with httpx.AsyncClient(base_url=base) as http:
            bearer = {"authorization": f"Bearer {token}"}
            wrong = [{}, {"authorization": "Bearer wrong"}, bearer | {"host": "rebound.example"}]
            assert [(await http.get("/api/runs", headers=headers)).status_code for headers in wrong] == [401, 401, 400]
            assert (await http.get("/api/runs", headers=bearer)).json() == []
            page = await http.get(link, follow_redirects=True)
            assert (page.status_code, str(page.url), base.startswith("http://127.0.0.1:")) == (200, f"{base}/", True)
    finally:
        process.terminate()
        await process.wait()


# What a page or an answer tells


async def test_run_page_shows_why_a_job_failed_as_it_was_raised(jobs):
    async def broken():
        raise ValueError("The ledger is closed.\nTo go on: reopen it.")

    await jobs.start(broken, run_id=(run_id := "a To go on: b"), labels=INITECH)
    await jobs.worker().run_due()
    page = (await client().get("/run", params={"id": run_id})).text
    assert '<p class="text">ValueError: The ledger is closed.\nTo go on: reopen it.</p>' in page

    await client().post("/run/cancel", params={"id": run_id}, data={"reason": "Too late,\nsorry"})
    page = (await client().get("/run", params={"id": run_id})).text
    assert "This run was cancelled by the manager (Too late,\nsorry).</p>" in page


@pytest.mark.parametrize("path", ["/run/retry?id=bug", "/api/runs/bug/retry"])
async def test_retry_records_who_asked_for_it(runs, jobs, path):
    async def broken():
        raise ValueError("A bug.")

    await jobs.start(broken, run_id="bug", labels=INITECH)
    await jobs.worker().run_due()
    await client().post(path)
    records = map(json.loads, (await runs.export("bug")).splitlines())
    assert [one["data"].get("by") for one in records if one.get("kind") == "queued"] == [None, "the manager"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("action", ["/api/waits/{}/approve", "/api/waits/{}/deny", "/api/runs/inner/cancel"])
async def test_user_who_may_see_only_a_nested_run_never_gets_the_outer_runs_id(
    runs, jobs, desk, monkeypatch, tmp_path, action
):
    monkeypatch.setattr(_stream, "_LONGEST_STREAM_SECONDS", 0.2)
    agent = desk(jobs.tool("refund", requires_approval=True))
    await jobs.start(lambda: jobs.ask(agent, run_id="inner", labels=INITECH), run_id="all-tenants")
    await jobs.worker().run_due()
    (wait,) = await runs.waits()

    naming = ["/", f"/?wait={wait.id}", "/run?id=inner", "/run/download?id=inner", "/run/events?id=inner"]
    naming += ["/api/waits", "/api/waits?run_id=inner", "/api/runs/inner", "/api/runs/inner/events"]
    for path in naming:
        for user, is_told in [("operator", True), ("manager", False)]:
            response = await client(user).get(path)
            assert (response.status_code, "all-tenants" in response.text) == (200, is_told), (user, path)
    assert [one["run_id"] for one in (await client().get("/api/waits")).json()] == ["inner"]
    assert (
        await Runs(tmp_path / "other").import_((await client().get("/run/download?id=inner")).content)
    ).id == "inner"

    response = await client().post(action.format(wait.id))
    assert (response.status_code, "all-tenants" in response.text) == (200, False)
