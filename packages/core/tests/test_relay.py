"""`Relay`, through which every stream of events goes."""

import asyncio

import pytest

from flyteplugins.agents.core.adapter import Relay


async def test_items_arrive_in_order_from_any_thread_and_then_the_result():
    async def work(emit):
        emit(None)
        await asyncio.to_thread(emit, 0)
        emit("last")
        return "done"

    async with Relay(work) as items:
        assert [item async for item in items] == [None, 0, "last"]
        assert [item async for item in items] == []
        assert await items.result() == "done"


async def test_items_before_an_error_are_delivered():
    async def work(emit):
        emit(1)
        raise KeyError("lost")

    async with Relay(work) as items:
        assert [item async for item in items] == [1]
        with pytest.raises(KeyError, match="lost"):
            await items.result()


async def test_leaving_early_waits_for_the_work_to_stop():
    cleaned_up = []

    async def work(emit):
        emit(1)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            cleaned_up.append(True)

    async with Relay(work) as items:
        assert await anext(items) == 1
    assert cleaned_up == [True]
