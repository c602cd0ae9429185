import contextlib
import json
import sqlite3
import subprocess
import sys

import pytest
from click.testing import CliRunner

from flyteplugins.agents.core import JournalError, delete_memory, read_memory, run_coro_sync
from flyteplugins.agents.core._cli import agents
from flyteplugins.agents.core._journal.sqlite import SqliteJournal

WRITER = """
import asyncio, sys
from flyteplugins.agents.core.adapter import Memory, RunOptions, open_run

async def main(name):
    async with open_run(sdk="bare", name="a", input=name, options=RunOptions(run_id=name, memory_key="ann")) as run:
        print(flush=True)
        sys.stdin.read()
        run.finish(None, None, Memory([f"{name} asks", f"{name} calls", f"{name} answers"]))

asyncio.run(main(sys.argv[1]))
"""


def hello() -> str:
    return "hello"


def test_twenty_processes_leave_twenty_whole_exchanges():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        writers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", WRITER, str(n)], **pipes)) for n in range(20)
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
    assert [writer.returncode for writer in writers] == [0] * 20
    exchanges = [exchange["messages"] for exchange in run_coro_sync(read_memory("ann"))]
    assert sorted(exchanges) == sorted([f"{n} asks", f"{n} calls", f"{n} answers"] for n in range(20))


async def test_any_string_is_a_key_of_its_own(call_tool):
    keys = ["x", "X", "../x", "x/", "", " ", "é", "e\u0301", "\0", "\ud800", "k" * 10_000]
    for number, key in enumerate(keys):
        await call_tool(hello, input=number, memory_key=key)
    assert await delete_memory("x") == 1
    found = [[exchange["messages"][0] for exchange in await read_memory(key)] for key in keys]
    assert found == [[], *([number] for number in range(1, len(keys)))]


async def test_damaged_memory_is_an_error_and_not_an_empty_history(call_tool):
    await call_tool(hello, memory_key="ann")
    with contextlib.closing(sqlite3.connect(SqliteJournal().location)) as db, db:
        db.execute("UPDATE records SET body = replace(body, 'hello', 'jello')")
    with pytest.raises(JournalError, match="is damaged"):
        await call_tool(hello, memory_key="ann")


def test_commands_show_and_delete_a_conversation(call_tool):
    def command(*arguments):
        return CliRunner().invoke(agents, ["memory", *arguments], catch_exceptions=False)

    run_coro_sync(call_tool(hello, input="\x1b[2J\x9b", memory_key="ann", run_id="r"))
    assert '"\\u001b[2J\\x9b"' in command("show", "ann").output
    assert [(item["run"], item["messages"]) for item in json.loads(command("show", "ann", "--json").output)] == [
        ("r", ["\x1b[2J\x9b", "hello"])
    ]
    assert [command("delete", key).exit_code for key in ("Ann", "ann", "ann")] == [1, 0, 1]
