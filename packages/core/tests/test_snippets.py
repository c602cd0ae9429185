import asyncio
import dataclasses
import json
import os
import signal
from typing import Literal, NotRequired, TypedDict
from unittest import mock

import pytest

from flyteplugins.agents.core import AgentError, CodeLimits, ConfigError, DriftError
from flyteplugins.agents.core._codemode.worker import Worker
from flyteplugins.agents.core.adapter import Function, RunOptions, Tool, code_tool

TIGHT = CodeLimits(memory=2**25, calls=50, output=10_000)


@pytest.fixture
def run(call_tool):
    async def run(code, *functions, limits=TIGHT, **options):
        tools = [function if isinstance(function, Tool) else Tool(function) for function in functions]
        return await call_tool(
            code_tool(map(Function.of, tools), RunOptions(code_mode=limits)), {"code": code}, **options
        )

    return run


def echo(value: object = None) -> object:
    return value


HOSTILE = {
    "while True: pass": "TimeoutError",
    "x = 'a' * 10**10": "MemoryError",
    "x = [0]\nwhile True: x = x + x": "MemoryError",
    "def f(): return f()\nf()": "RecursionError",
    "while True:\n  try: print('x' * 1000)\n  except Exception: pass": "printed more than 10,000 characters",
    "x = [1]\nfor _ in range(60): x = [x, x]\nx": "The result has more than",
    "x = []\nfor _ in range(500): x = [x]\nawait echo(x)": "The call of echo has more than",
    "while True: await echo()": "more than 50 calls",
    "import time\nwhile True: time.time()": "more than 50 calls",
    "import asyncio\nawait asyncio.sleep(3600)": "sleep for more than",
    "open(SECRET).read()": "PermissionError",
    "from pathlib import Path\nPath(SECRET).write_text('x')": "PermissionError",
    "import os\nos.environ['HOME']": "not supported",
    "import os\nos.getenv('HOME')": "not supported",
    "import subprocess": "subprocess",
    "1 +": "did not run",
    "await missing()": "did not run",
    "print('so far')\n1 / int('0')": "ZeroDivisionError: division by zero (line 2)\nPrinted:\nso far",
}


@pytest.mark.parametrize("code", HOSTILE)
async def test_bad_snippet_ends_with_a_message_for_the_model(run, code, tmp_path):
    (secret := tmp_path / "secret").write_text("swordfish")
    # On a busy machine, a short time limit could come before the limit that a case is about.
    limits = dataclasses.replace(TIGHT, seconds=0.5) if HOSTILE[code] == "TimeoutError" else TIGHT
    outcome = await run(code.replace("SECRET", repr(str(secret))), echo, limits=limits)
    assert (outcome.failed, HOSTILE[code] in outcome.text) == (True, True), outcome.text
    assert len(outcome.text) < 25_000
    assert ("swordfish" in outcome.text, os.environ["HOME"] == outcome.text) == (False, False)
    assert secret.read_text() == "swordfish"


class Line(TypedDict):
    sku: str
    note: NotRequired[str]


def quote(speed: Literal["slow", "fast"] = "slow", *, lines: list[Line]) -> dict[str, float | None]:
    """Price some lines.

    Args:
        speed: How soon.
    """
    return {speed: len(lines)}


async def test_stubs_are_typed_and_checked(run):
    described = code_tool([Function.of(Tool(quote))], RunOptions(code_mode=True)).__doc__
    assert "class LineDict(TypedDict):\n    sku: str\n    note: NotRequired[str]" in described
    assert "quote(lines: list[LineDict], speed: Literal['slow', 'fast'] = ...) -> dict[str, float | None]:" in described
    assert "speed: How soon." in described
    assert (
        await run("lines = [{'sku': 'a'}]\n[await quote(lines, s) for s in ['fast']]", quote)
    ).value == '[{"fast":1}]'
    assert "did not run" in (await run("await quote([], speed=3)", quote)).text


async def test_awkward_names_and_references_to_tools(run):
    tools = [Tool(echo, name=name) for name in ("sum", "get-order", "class")]
    outcome = await run(
        "f = sum_tool\nprint(sum([1, 2]))\n[await f(1), await get_order(2), await class_tool({3})]", *tools
    )
    assert outcome.value == "Printed:\n3\n\nResult:\n[1,2,[3]]"


async def test_order_of_completion_is_never_visible_and_calls_are_limited(run):
    running, most = set(), []

    async def work(n: int) -> int:
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.2 - n / 50)
        running.remove(n)
        return n

    code = "import asyncio\nseen = []\nasync def one(n): seen.append(await work(n))\n"
    code += "await asyncio.gather(*[one(n) for n in range(8)])\nseen"
    assert json.loads((await run(code, work, limits=CodeLimits(at_once=4))).value) == list(range(8))
    assert max(most) == 4


async def test_call_that_is_not_awaited_is_settled(run):
    ran = []

    async def slow() -> None:
        await asyncio.sleep(0.1)
        ran.append(1)

    assert ((await run("x = slow()\n'over'", slow)).value, ran) == ("over", [1])


async def test_fault_passes_the_snippet_by_and_changed_calls_are_drift(run):
    def lost() -> None:
        raise AgentError("The node went away.")

    code = "await echo(1)\ntry:\n    await lost()\nexcept BaseException:\n    await echo(2)"
    with pytest.raises(AgentError, match="The node went away"):
        await run(code, echo, lost, run_id="r")
    with pytest.raises(DriftError, match="makes other calls"):
        await run(code, Tool(lambda other: other, name="echo"), lost, run_id="r")


async def test_tool_may_use_code_mode_itself(run):
    async def inner() -> str:
        return (await run("6 * 7")).value

    assert (
        await run("import asyncio\nawait asyncio.gather(inner(), inner(), inner())", inner)
    ).value == '["42","42","42"]'


def test_limits_are_checked():
    with pytest.raises(ConfigError, match="at_once"):
        CodeLimits(at_once=0)


async def test_fork_within_a_snippet_draws_the_same_numbers(run, command):
    code = "import random\nfirst = await echo(random.random())\nawait echo()\nfirst"
    drawn = (await run(code, echo, run_id="r")).value
    *_, last = json.loads((await command("show", "r", "--json")).stdout)["steps"]
    forked = (await command("fork", "r", "--at", last["path"])).stdout.strip()
    assert (await run(code, echo, run_id=forked)).value == drawn != (await run(code, echo, run_id="s")).value


async def test_sandbox_that_is_killed_from_outside_fails_the_attempt(run):
    ran = []

    def pay(order: int) -> None:
        ran.append(order)
        if ran == [1]:
            os.kill(opened.call_args.args[0]._pid, signal.SIGKILL)

    code = "await pay(1)\nawait pay(2)\n'paid'"
    with mock.patch.object(Worker, "_open", autospec=True, side_effect=Worker._open) as opened:
        with pytest.raises(AgentError, match="killed from outside"):
            await run(code, pay, run_id="r")
        assert ((await run(code, pay, run_id="r")).value, ran) == ("paid", [1, 2])


async def test_keys_that_json_writes_alike_are_both_kept(run):
    def counts() -> dict:
        return {1: "a", "1": "b"}

    outcome = await run("[len(await counts()), {2: 'c', '2': 'd'}]", counts)
    assert '[2,{"2 (int)":"c","2":"d"}]' in outcome.text
