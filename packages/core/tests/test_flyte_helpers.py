"""The sync bridge, and Flyte's memory store."""

import asyncio
import inspect

import flyte
import pytest

from flyteplugins.agents.core import resolve_memory, run_coro_sync, sync_variant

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
