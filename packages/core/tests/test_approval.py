"""The command line and the terminal, on a real journal."""

import asyncio
import json
import os
import pty
import select
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from flyteplugins.agents.core import AgentError, ConfigError, ExecutionContext, tool
from flyteplugins.agents.core._cli import agents
from flyteplugins.agents.core._journal import questions
from flyteplugins.agents.core.adapter import Tool

HOSTILE = "\x1b[2J\u202e[red]\n" + "x" * 5000


async def command(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, agents, arguments, catch_exceptions=False)
    return result.exit_code, result.output


async def waiting(count=1):
    while len(found := json.loads((await command("approvals", "--json"))[1])) < count:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return found


@pytest.fixture
def refund():
    def refund(order: str = "7") -> str:
        made.ran.append(order)
        return "refunded"

    made = Tool(refund, requires_approval=True)
    made.ran = []
    return made


def test_flyte_command_lists_nothing_and_creates_nothing(tmp_path):
    done = subprocess.run(["flyte", "agents", "approvals", "--json"], capture_output=True, text=True)
    assert json.loads(done.stdout) == []
    assert not Path(tmp_path, ".flyte/agents").exists()


async def test_bad_ids_change_nothing(call_tool, refund):
    with mock.patch.object(questions, "new_id", side_effect=["ab1111111111", "ab2222222222"]):
        runs = [asyncio.ensure_future(call_tool(refund, {"order": name}, run_id=name)) for name in "xy"]
        requests = await waiting(2)
    for arguments, message in [
        (["approve", "zz"], "No request has the id 'zz'"),
        (["approve", ""], "No request has the id ''"),
        (["approve", "ab"], "ambiguous: it starts ab1111111111, ab2222222222"),
        (["resolve", "ab1", "--retry"], "is answered with `approve` or `deny`"),
        (["resolve", "ab1"], "either --result JSON or --retry"),
        (["resolve", "ab1", "--result", "refunded"], "Text needs quotes"),
    ]:
        status, printed = await command(*arguments)
        assert (status, message in printed) == (1, True), printed
    listed = json.loads((await command("approvals", "--json"))[1])
    assert [(item["run"], item["tool"], item["args"]) for item in listed] == [
        (request["run"], "refund", {"order": request["run"]}) for request in requests
    ]
    assert [(await command(*arguments))[0] for arguments in (["deny", "AB1 "], ["approve", "ab2"])] == [0, 0]
    status, printed = await command("approve", "ab1")
    assert (status, f"already denied by {questions.operator()} at " in printed) == (1, True)
    await asyncio.gather(*runs)
    assert refund.ran == [request["run"] for request in requests if request["id"].startswith("ab2")]


async def test_arguments_are_shown_whole_and_harmless(call_tool, refund, caplog):
    running = asyncio.ensure_future(call_tool(refund, {"order": HOSTILE}, run_id="r"))
    (request,) = await waiting()
    shown = [(await command("approvals"))[1], (await command("deny", request["id"]))[1]]
    await running
    for text in (*shown, caplog.text):
        assert "\\u001b[2J\\u202e[red]\\n" + "x" * 5000 in text


async def test_request_expires_while_its_run_is_dead(call_tool, refund):
    running = asyncio.ensure_future(call_tool(refund, run_id="r", approval_timeout=600))
    (request,) = await waiting()
    running.cancel()
    await asyncio.wait([running])
    with mock.patch("time.time", return_value=request["expires"]):
        assert "expired" in (await command("approve", request["id"]))[1]
        assert "in time" in (await call_tool(refund, run_id="r", approval_timeout=600)).text
    assert refund.ran == []


async def test_request_of_an_unstored_run_goes_with_it(call_tool, refund):
    running = asyncio.ensure_future(call_tool(refund, durable=False))
    await waiting()
    running.cancel()
    await asyncio.wait([running])
    assert json.loads((await command("approvals", "--json"))[1]) == []


@pytest.mark.parametrize("predicate", [lambda args: None, lambda args: args["missing"]], ids=["none", "raises"])
async def test_unclear_predicate_asks(call_tool, predicate):
    made = Tool(lambda: "ran", name="pay", requires_approval=predicate)
    assert "denied" in (await call_tool(made, approval_callback=lambda *_: False)).text


async def test_callback_cannot_change_the_arguments(call_tool, refund):
    await call_tool(refund, approval_callback=lambda _, args: args.pop("order") == "7")
    assert refund.ran == ["7"]


@pytest.fixture
def keyboard():
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keys, os.fdopen(theirs) as stdin, mock.patch.object(sys, "stdin", stdin):
        yield keys


@pytest.mark.parametrize(("typed", "ran"), [("y", ["7"]), ("Yes ", ["7"]), ("NO", []), ("\nmaybe\nyess\nn", [])])
async def test_answer_at_the_terminal(call_tool, refund, keyboard, capsys, typed, ran):
    keyboard.write(b"y\n")  # Typed before the question, so it must not answer it.
    await asyncio.to_thread(select.select, [sys.stdin], [], [])
    running = asyncio.ensure_future(call_tool(refund, run_id="r"))
    for line in typed.split("\n"):
        while 'Approve refund({"order":"7"})? [y/n]' not in capsys.readouterr().err:
            assert not (await asyncio.wait([running], timeout=0.01))[0]
        keyboard.write(f"{line}\n".encode())
    await running
    assert (refund.ran, "Approve" in capsys.readouterr().err) == (ran, False)


async def test_command_answers_while_the_terminal_is_asking(call_tool, refund, keyboard):
    running = asyncio.ensure_future(call_tool(refund, run_id="r"))
    (request,) = await waiting()
    await command("approve", request["id"])
    assert (await running).value == "refunded"


async def test_overlapping_uses_in_one_call_keep_their_own_approvals_and_keys(call_tool):
    asked, keys, second_paid = [], [], asyncio.Event()

    @tool(requires_approval=True)
    async def pay(order: str, call: ExecutionContext) -> None:
        keys.append((order, call.idempotency_key))
        second_paid.set()

    async def settle() -> None:
        await asyncio.gather(pay("a"), pay("a"), pay("b"))
        if len(keys) == 3:
            raise AgentError("A crash.")

    async def approve(_, args):
        asked.append(args["order"])
        return args["order"] == "b" or await second_paid.wait()

    with pytest.raises(AgentError):
        await call_tool(settle, run_id="r", approval_callback=approve)
    await call_tool(settle, run_id="r", approval_callback=approve)
    assert asked == ["a", "a", "b"]
    assert sorted(keys[:3]) == sorted(keys[3:])
    assert len(set(keys)) == 3


async def test_showing_an_iterable_does_not_use_it_up(call_tool):
    def ship(orders: Iterable[str]) -> list:
        return list(orders)

    gated = tool(tool(ship, requires_approval=True), name="send")
    seen = []
    outcome = await call_tool(
        gated, {"orders": ["a"]}, run_id="r", approval_callback=lambda it, args: not seen.append((it.name, args))
    )
    assert (outcome.value, seen) == (["a"], [("send", {"orders": ["a"]})])


def test_gate_on_an_unbound_method_is_refused():
    with pytest.raises(ConfigError, match="is a method"):
        tool(lambda self: None, name="refund", requires_approval=True)
