"""The commands on runs, on the local journal and on an object store."""

import asyncio
import contextlib
import json
import os
import re
import shlex

import pytest

from flyteplugins.agents.core import (
    AgentError,
    ExecutionContext,
    OutcomeUnknownError,
    RunSuspended,
    S,
    ask_user,
    durable_step,
    read_memory,
    step,
    tool,
)
from flyteplugins.agents.core.testing import replaying

HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J[bold]\u202e"


@pytest.fixture(autouse=True, params=["sqlite", "objects"])
def _store(request, object_store):
    if request.param == "objects":
        os.environ["FLYTE_AGENTS_STORE"] = object_store


@pytest.fixture
def as_json(command):
    async def run(*arguments):
        return json.loads((await command(*arguments, "--json")).stdout)

    return run


def echo(text: str) -> str:
    return text


def lose(text: str) -> str:
    raise AgentError("The node went away.")


async def test_list_and_show(command, as_json, desk, in_task):
    assert (await as_json("list"), "No run is recorded" in (await command("list")).output) == ([], True)
    await desk(echo, name=HOSTILE).run.aio(HOSTILE, run_id="order-1")
    with pytest.raises(AgentError):
        await desk(echo, lose).run.aio("Go.", run_id="order-12")
    assert [(run["id"], run["status"]) for run in await as_json("list")] == [
        ("order-12", "failed"),
        ("order-1", "finished"),
    ]
    assert "run_id='order-12'" in (await command("show", "order-12")).output
    shown = await as_json("show", "order-1")
    assert (shown["resume"], shown["total"]["cost"]) == (None, pytest.approx(2 * (1000 * 2e-6 + 100 * 8e-6)))
    for arguments in (["list"], ["show", "order-1"], ["diff", "order-1", "order-12"]):
        printed = (await command(*arguments)).output
        assert ("[bold]" in printed, "\x1b" in printed, "\u202e" in printed) == (True, False, False)
    page = (await command("report", "order-1")).stdout
    assert ("&lt;img src=x" in page, "<img" in page, "\x1b" in page) == (True, False, False)
    for prefix, message in (("order", "ambiguous"), ("zz", "No run in"), ("", "No run in")):
        result = await command("show", prefix)
        assert (result.exit_code, message in result.stderr) == (1, True)


async def test_list_is_narrowed_and_paged(command, desk):
    for run_id in ("order 1", "order 2"):
        await desk().run.aio("Go.", run_id=run_id)
    first = await command("list", "--limit", 1, "--status", "Finished")
    second = await command("list", *shlex.split(first.stderr.partition("add: ")[2]))
    assert [re.findall(r"order \d", page.stdout) for page in (first, second)] == [["order 2"], ["order 1"]]
    assert "--status takes one of" in (await command("list", "--status", "done")).stderr


async def test_show_names_what_a_run_waits_for(command, as_json, desk):
    running = asyncio.ensure_future(desk(tool(echo, requires_approval=True)).run.aio("Go.", run_id="r"))
    while not (waiting := await as_json("approvals")):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert f"flyte agents approve {waiting[0]['id']}" in (await command("show", "r")).output
    assert (await as_json("prune"))["runs"] == []
    await command("deny", waiting[0]["id"], "--reason", "No.")
    await running
    (row,) = [row for row in (await as_json("show", "r"))["steps"] if row["kind"] == "approval"]
    assert (row["status"], row["note"].endswith(": No.")) == ("denied", True)


async def test_show_words_a_cost_that_is_unknown(command, as_json, desk):
    await desk().run.aio("Go.", run_id="priced")
    await desk(model="home-made").run.aio("Go.", run_id="unpriced")
    assert "In all: 1 turn, 0 calls, 1,100 tokens, $0.0028\n" in (await command("show", "priced")).output
    printed = (await command("show", "unpriced")).output
    assert "1,100 tokens, cost unknown\nReplayed: 0 turns, 0 calls, 0 tokens, $0.00\n" in printed
    assert (await as_json("show", "unpriced"))["total"]["price"] == "unknown"


@pytest.mark.parametrize("arguments", [["approve"], ["deny"], ["answer", "yes"], ["resolve", "--retry"]], ids=str)
async def test_id_of_a_run_is_answered_with_its_requests_and_their_commands(command, jobs, runs, desk, arguments):
    async def both():
        await asyncio.gather(ask_user("Why?"), jobs.ask(desk(jobs.tool("pay", requires_approval=True))))

    await jobs.start(both, run_id="order-1")
    await jobs.start(lambda: ask_user("Who?"), run_id="other")
    await jobs.worker().run_due()
    ids = {wait.kind: wait.id for wait in await runs.waits(run_id="order-1")}
    verb, *rest = arguments
    for given in ("order-1", "ord"):
        result = await command(verb, given, *rest)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "'order-1' is the id of a run" in result.stderr
        assert re.findall(r"flyte agents (\w+) (\w+)", "".join(sorted(result.stderr.splitlines(keepends=True)))) == [
            ("answer", ids["question"]),
            ("deny" if verb == "deny" else "approve", ids["approval"]),
        ]
    assert (len(await runs.waits()), jobs.ran) == (3, [])


async def test_id_of_a_run_is_not_taken_for_the_start_of_a_request(command, jobs, runs, desk):
    with pytest.raises(RunSuspended) as stopped:
        await jobs.ask(desk(jobs.tool("pay", requires_approval=True)), run_id="order-1", on_wait="suspend")
    (wait,) = stopped.value.waits
    await desk().run.aio("Go.", run_id=wait.id[:2])
    result = await command("approve", wait.id[:2])
    assert (result.exit_code, "That run has no open request." in result.stderr) == (1, True)
    assert await runs.decision(wait.id) is None
    assert (await command("approve", wait.id[:3])).stdout.startswith("Approved pay(")


async def test_id_of_a_run_that_is_not_stored_is_answered_with_its_request(command, jobs, desk):
    running = asyncio.ensure_future(jobs.ask(desk(jobs.tool("pay", requires_approval=True))))
    (wait,) = await jobs.waits()
    assert f"flyte agents approve {wait.id}" in (await command("approve", wait.run_id)).stderr
    await command("approve", wait.id)
    await running
    assert jobs.ran == ["pay"]


@pytest.mark.parametrize("is_job", [False, True], ids=["script", "job"])
async def test_resolve_says_how_this_run_goes_on(command, jobs, desk, is_job):
    wire = jobs.slow_tool("wire", retry_safe=False)

    async def run():
        return await jobs.ask(desk(wire.tool), **{} if is_job else {"run_id": "r"})

    if is_job:
        await jobs.start(run, run_id="r")
    attempt = (lambda: jobs.worker(drain=0).run_due()) if is_job else run
    first = asyncio.ensure_future(attempt())
    await wire.started.wait()
    first.cancel()
    await asyncio.wait([first])
    with contextlib.suppress(OutcomeUnknownError):
        await attempt()
    (wait,) = await jobs.waits()
    resolved, resume = (await command("resolve", wait.id, "--result", '"wired"')).stdout.splitlines()
    assert resolved == 'Resolved wire({"text":"Go."}) in run r.'
    assert ("flyte agents work" in resume, "run_id='r'" in resume) == (is_job, not is_job)


async def test_fork_has_its_own_keys_and_keeps_earlier_nested_steps(command, as_json, desk):
    keys, invoices = [], []

    async def invoice():
        return invoices.append(1)

    async def first(text: str) -> str:
        return (await desk(name="inner").run.aio(text)).summary

    def pay(text: str, call: ExecutionContext) -> str:
        return keys.append(call.idempotency_key) or "paid"

    async def run(run_id, **options):
        agent = desk(first, pay, **options)
        inner = agent.call_llm

        async def call_llm(*request):
            await durable_step("invoice", invoice) if len(request[2]) == 3 else None
            return await inner(*request)

        agent.call_llm = call_llm
        return await agent.run.aio("Go.", run_id=run_id)

    await run("r")
    assert "Its steps: turn-1, turn-1/call-1, turn-2" in (await command("fork", "r", "--at", "turn-9")).stderr
    result = await command("fork", "r", "--at", "turn-2/call-1")
    assert "would run again: pay (turn-2/call-1)" in result.stderr
    await run(forked := result.stdout.strip(), instructions="Be kind.")
    assert (len(set(keys)), desk.asked, len(invoices)) == (2, 5, 1)
    assert [row["title"] for row in (await as_json("show", forked))["steps"] if row["kind"] == "agent"] == [
        "inner",
        "durable_step",
    ]
    assert [(row["step"], row["changes"]) for row in await as_json("diff", "r", forked) if row["status"] != "same"] == [
        ("turn-3", ["the instructions"])
    ]


async def test_fork_of_a_pipeline_commits_no_memory(as_json, desk):
    pipeline = step(desk(), "1", writes="a") >> step(desk(), "{a}", writes="b", memory_key="ann") >> S.counter("user:n")
    await pipeline.run(run_id="r", memory_key="ann")
    await pipeline.run(run_id=(await as_json("fork", "r", "--at", "b-1"))["id"], memory_key="ann")
    assert (desk.asked, len(await read_memory("ann"))) == (3, 2)


@pytest.fixture
async def exported(command, desk, tmp_path):
    async def inner(text: str) -> str:
        return (await desk(echo).run.aio(text * 20_000)).summary

    await desk(inner).run.aio("é\ud800\u2028".encode("utf-8", "replace").decode(), run_id="r")
    text = (await command("export", "r")).stdout
    await command("prune")
    return text


RESAVED = {
    "as it is": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
    "UTF-16": lambda text: text.rstrip().encode("utf-16"),
}


@pytest.mark.parametrize("how", RESAVED)
async def test_resaved_export_imports_the_same(command, as_json, exported, tmp_path, how):
    (file := tmp_path / "run.jsonl").write_bytes(RESAVED[how](exported))
    assert [await as_json("import", file) for _ in range(2)] == [{"id": "r", "new": new} for new in (True, False)]
    assert (await command("export", "r")).stdout == exported


async def test_bad_export_is_refused_with_its_line(command, as_json, exported, desk, tmp_path):
    lines = exported.splitlines(keepends=True)
    for text, message in [
        ("", "line 1: This file is not a run export"),
        ("".join(lines[:5]), "line 5: The file is cut off"),
        ("".join(lines[:5])[:-9], "line 5: This line is not a whole JSON object"),
        ("".join(lines[:3] + lines[4:]), f"line {len(lines) - 1}: The lines above are not"),
        (exported * 2, f"line {len(lines) + 1}: There is more"),
        (exported.replace('export":2', 'export":3'), "line 1: This export has format version 3, newer than the 2"),
        (exported.replace('"format":2', '"format":3'), "line 3: This entry has format version 3, newer than the 2"),
    ]:
        (file := tmp_path / "run.jsonl").write_text(text)
        result = await command("import", file)
        assert (result.exit_code, message in result.stderr, await as_json("list", "--all")) == (1, True, []), (
            result.stderr
        )
    file.write_text(exported)
    await desk().run.aio("Another.", run_id="r")
    assert "has another run" in (await command("import", file)).stderr
    assert len(await as_json("list", "--all")) == 1


async def test_prune_spares_unfinished_runs_and_memory_unless_told(as_json, desk, in_task):
    async def both():
        await desk(name="first").run.aio("Go.")
        await desk(lose).run.aio("Go.")

    await desk().run.aio("Go.", run_id="done", memory_key="ann")
    with pytest.raises(Exception, match="went away"):
        await in_task(both)
    assert (await as_json("prune", "--older-than", "1h"))["runs"] == []
    assert (await as_json("prune", "--dry-run", "--memory")) == {
        "runs": ["done"],
        "memory": ["ann"],
        "spared": 2,
        "dry_run": True,
    }
    assert len(await as_json("list")) == 3
    await as_json("prune")
    assert (len(await as_json("list")), len(await read_memory("ann"))) == (2, 1)
    await as_json("prune", "--unfinished", "--memory")
    assert (await as_json("list", "--all"), await read_memory("ann")) == ([], [])


@pytest.mark.parametrize("verb", ["prune", "cancel", "retry"])
async def test_id_of_a_run_that_is_gone_does_not_change_a_run_whose_id_starts_with_it(command, as_json, desk, verb):
    await desk(echo).run.aio("Go.", run_id="refund")
    fork = (await as_json("fork", "refund", "--at", "2"))["id"]
    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id="order-12")
    await command("prune", "refund")
    before = await as_json("list")
    assert {run["id"] for run in before} == {fork, "order-12"}
    for gone, other in (("refund", fork), ("order-1", "order-12")):
        result = await command(verb, gone, *["--unfinished"] * (verb == "prune"))
        assert (result.exit_code, f"If you mean {other!r}" in result.stderr) == (1, True)
    assert await as_json("list") == before


@pytest.mark.parametrize(
    ("verb", "given", "other"),
    [
        ("prune", "ticket-ann", "ticket-ann-2"),
        ("prune", "ticket-a", "ticket-a2"),
        ("prune", "20261231-115500-00001", "20261231-115500-000012"),
        ("prune", "20261231115500000001", "202612311155000000012"),
        ("cancel", "refund-bob", "refund-bobby"),
        ("retry", "refund-bob", "refund-bobby"),
    ],
)
async def test_start_that_could_be_a_whole_id_changes_nothing(command, as_json, desk, verb, given, other):
    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id=other)
    before = await as_json("list")
    result = await command(verb, given, *["--unfinished"] * (verb == "prune"))
    assert (result.exit_code, f"If you mean {other!r}" in result.stderr) == (1, True)
    assert await as_json("list") == before


async def test_prune_takes_the_start_of_a_name_or_of_a_random_id(command, as_json, desk):
    await desk().run.aio("Go.", run_id="3f2a9c1e5b7d3f2a9c1e")
    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id="order-12")
    assert "add --unfinished" not in (await command("prune", "3f2", "--older-than", "1d")).output
    assert "add --unfinished" in (await command("prune", "3f2", "ord")).output
    assert (await as_json("prune", "--unfinished", "ord"))["runs"] == ["order-12"]
    assert await as_json("list") == []


async def test_replay_runs_nothing_live_and_notices_every_drift(command, desk, tmp_path):
    export, asked = tmp_path / "run.jsonl", []
    with pytest.raises(AgentError):
        await desk(echo, lose).run.aio("Go.", run_id="r")
    await command("export", "r", "-o", export)

    def unexpected(text: str) -> str:
        return asked.append(text)

    for agent, prompt, message in [
        (desk(echo, tool(unexpected, name="lose")), "Go.", "goes beyond its record, to `lose`"),
        (desk(echo, lose), "Stop.", "another input"),
        (desk(echo, lose, max_turns=1), "Go.", "ended before turn-2"),
        (None, "", "No agent ran"),
    ]:
        with pytest.raises(AssertionError, match=message), replaying(export):
            await (agent.run.aio(prompt, durable=False) if agent else asyncio.sleep(0))
    assert (asked, desk.asked) == ([], 2)
