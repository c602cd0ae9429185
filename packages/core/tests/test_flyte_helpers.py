"""The sync bridge, and Flyte's memory store."""

import asyncio
import inspect
import sys
import threading
import time
from pathlib import Path

import flyte
import pytest

from flyteplugins.agents.core import Runs, resolve_memory, run_coro_sync, sync_variant

TENANT = {"org": "acme", "project": "support", "domain": "development"}


async def running_loop():
    return asyncio.get_running_loop()


def test_sync_calls_from_one_thread_share_a_loop_that_stays_alive():
    loop = run_coro_sync(running_loop())
    assert run_coro_sync(running_loop()) is loop
    assert loop.is_running()


async def test_sync_call_works_under_a_running_loop():
    assert run_coro_sync(running_loop()) is not asyncio.get_running_loop()


def test_sync_call_raises_the_exception_itself():
    error = KeyError("order")

    async def fail():
        raise error

    with pytest.raises(KeyError) as caught:
        run_coro_sync(fail())
    assert caught.value is error


def test_threads_that_come_and_go_leak_no_threads_or_descriptors():
    def serve(count, at_once):
        together, loops = threading.Barrier(at_once), set()

        def request():
            loops.add(run_coro_sync(running_loop()))
            together.wait()

        for _ in range(count):
            threads = [threading.Thread(target=request) for _ in range(at_once)]
            for step in (threading.Thread.start, threading.Thread.join):
                list(map(step, threads))
        return loops

    assert len(serve(50, 1)) == 1
    descriptors, loops = len(list(Path("/dev/fd").iterdir())), serve(2, 30)
    deadline = time.monotonic() + 60
    while sum(not loop.is_closed() for loop in loops) > 8 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert sum(not loop.is_closed() for loop in loops) <= 8
    assert len(list(Path("/dev/fd").iterdir())) <= descriptors + 3 * 8


def exits(text: str) -> str:
    sys.exit(2)


async def exits_on_the_loop(text: str) -> str:
    sys.exit(2)


async def exits_in_a_task(text: str) -> str:
    return await asyncio.create_task(exits_on_the_loop(text))


@pytest.mark.parametrize("tool", [exits, exits_on_the_loop, exits_in_a_task])
def test_tool_that_exits_gives_its_caller_one_exception_and_later_runs_work(desk, caplog, tool):
    def repaired(text: str) -> str:
        return "repaired"

    with pytest.raises(SystemExit) as caught:
        desk(tool).run("Go.", run_id="r")
    assert caught.value.code == 2
    assert run_coro_sync(Runs().get("r")).status in ("failed", "unfinished")
    repaired.__name__ = tool.__name__
    assert desk(repaired).run("Go.", run_id="r").summary.endswith("repaired")
    assert desk.asked == 2
    assert [record for record in caplog.records if record.name == "asyncio"] == []


async def test_sync_call_stays_in_its_flyte_task(in_task):
    async def action():
        return flyte.ctx().action

    async def body():
        return await action(), run_coro_sync(action())

    direct, bridged = await in_task(body)
    assert bridged == direct


def test_sync_variant_blocks_and_keeps_the_signature_and_docstring():
    async def greet(name: str, *, mark: str = ".") -> str:
        """Say hello."""
        return f"Hello {name}{mark}"

    blocking = sync_variant(greet)
    assert blocking("you", mark="!") == "Hello you!"
    assert not inspect.iscoroutinefunction(blocking)
    assert (inspect.signature(blocking), blocking.__doc__) == (inspect.signature(greet), "Say hello.")


async def test_memory_store_is_found_by_its_key_in_a_later_run(in_task):
    message = {"role": "user", "content": "Remember me."}

    async def remember():
        store = await resolve_memory("customer")
        store.append(message)
        await store.save.aio()

    await in_task(remember, name="first", **TENANT)
    same = await in_task(lambda: resolve_memory("customer", audit=False), name="second", **TENANT)
    other = await in_task(lambda: resolve_memory("stranger"), name="third", **TENANT)
    assert (same.messages, same.audit) == ([message], False)
    assert (other.messages, other.audit) == ([], True)


@pytest.mark.parametrize("key", [None, ""])
async def test_no_key_means_no_memory_store(in_task, key):
    assert await in_task(lambda: resolve_memory(key), **TENANT) is None


async def test_unavailable_memory_store_is_logged_and_none(in_task, caplog):
    assert await in_task(lambda: resolve_memory("a/b"), **TENANT) is None
    assert await resolve_memory("outside") is None
    assert "'a/b' is unavailable" in caplog.text
    assert "'outside' is unavailable" in caplog.text
