"""What tools change in `context=` or `deps=` comes back in a replay."""

import asyncio
import datetime
from dataclasses import dataclass, field
from typing import Any

import pytest

from ... import UnstorableResultError
from ... import tool as core_tool
from .. import _ledger
from .._driver import Keywords
from .._provider import Call
from .._world import World, calling
from .base import Scenarios, Worlds, in_turns, once
from .delegation import SPECIALIST, delegating


class Table:
    """Stands for a data frame, which cannot be stored."""

    def __init__(self, rows: str) -> None:
        self.rows = rows

    def __array__(self) -> None: ...


@dataclass
class Seat:
    row: str
    day: datetime.date


@dataclass
class Booking:
    seats: list[Seat] = field(default_factory=list)
    count: int = 0
    tables: dict[str, Table] = field(default_factory=dict)


async def book(state: Booking, order: str) -> str:
    """Book a seat."""
    state.count += 1
    state.seats.append(Seat(order, datetime.date(2030, 1, state.count)))
    await _ledger.act_async("book", order=order)
    return f"Seat number {len(state.seats)}."


def load(state: Booking, order: str) -> str:
    """Load a table."""
    receipt = _ledger.act("load", order=order)
    state.tables[f"table {len(state.tables)}"] = Table(order)
    return receipt


async def show(state: Booking, order: str) -> str:
    """Show the tables."""
    await _ledger.act_async("show", order=order)
    return str({name: table.rows for name, table in state.tables.items()})


class State(Scenarios):
    """State in `context=` and `deps=`"""

    @pytest.fixture
    def given(self) -> str:
        if not self.driver.state_keyword:
            pytest.skip("This SDK gives its tools no object of the caller's.")
        return self.driver.state_keyword

    def _agent(self, *tools: Any) -> Keywords:
        return {**self.driver.prebuilt(name="support", instructions="Help.", tools=tools), "run_id": "booking"}

    async def test_state_after_a_crash_at_every_step(self, worlds: Worlds, given: str) -> None:
        """After a crash at any step, and in the replay of a finished run, the object ends as in an uncrashed run"""

        async def run(world: World) -> Booking:
            agent, state = self._agent(self.driver.native_tool(self.driver.with_state(book))), Booking()
            await world.run_with(agent | {given: state})
            return state

        with worlds() as world:
            world.script = calling("book", "book")
            expected, transcript = await run(world), world.transcript()
            assert [seat.day.day for seat in expected.seats] == [1, 2]
            assert await run(world) == expected
        for step in range(1, 5):
            with worlds() as world:
                world.script = calling("book", "book")
                await world.crash(step, run(world))
                assert (await run(world), world.transcript()) == (expected, transcript)

    async def test_state_of_parallel_calls(self, world: World, given: str) -> None:
        """Parallel calls end in the state that they first ended in, and a killed one's change is made once"""

        async def reserve(state: Booking, order: str) -> str:
            """Reserve a seat."""
            state.count += 1
            while order == "slow" and not world.recorded("outcome"):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            await _ledger.act_async(order)
            state.seats.append(Seat(order, datetime.date.min))
            return "Reserved."

        async def run() -> tuple[int, list[str]]:
            state = Booking()
            await world.run_with(self._agent(self.driver.native_tool(self.driver.with_state(reserve))) | {given: state})
            return state.count, [seat.row for seat in state.seats]

        world.script = in_turns([Call("reserve", {"order": "slow"}), Call("reserve", {"order": "quick"})])
        world.crash_when(lambda what: what == "slow")
        await world.crash(None, run())
        assert await run() == await run() == (2, ["quick", "slow"])
        assert world.ran == ["quick", "slow"]

    async def test_state_of_a_sub_agent(self, worlds: Worlds, given: str) -> None:
        """What a sub-agent's tools changed comes back, whether or not the sub-agent had finished"""
        driver = self.driver

        async def refund(state: Booking, order: str) -> str:
            """Refund an order."""
            return await book(state, order)

        async def run(world: World) -> int:
            tools, its_tools = [driver.native_tool(_ledger.lookup)], [driver.native_tool(driver.with_state(refund))]
            agent, state = driver.with_sub_agent(tools=tools, instructions=SPECIALIST, its_tools=its_tools), Booking()
            await world.run_with(agent | {given: state, "run_id": "booking"})
            return state.count

        for step in (5, 6):
            with worlds() as world:
                world.script = delegating(driver.ask_specialist("Refund it."))
                await world.crash(step, run(world))
                assert (await run(world), world.ran) == (1, ["lookup", "book"])

    @pytest.mark.parametrize("option", ["rerun", "skip"])
    async def test_state_that_cannot_be_stored(
        self, world: World, given: str, option: str, caplog: pytest.LogCaptureFixture
    ) -> None:
        """A change that cannot be stored warns, and stops a resume until the tool has `on_replay=`"""
        tool = self.driver.adapter.tool

        async def run(**options: str) -> None:
            tools = tool(self.driver.with_state(load), **options), tool(self.driver.with_state(show))
            await world.run_with(self._agent(*tools) | {given: Booking()})

        world.script = in_turns([Call("load", {"order": "2024"})], [Call("show", {"order": "all"})])
        await world.crash(2, run())
        assert f"`load` changed `{given}.tables.table 0`" in caplog.text
        with pytest.raises(UnstorableResultError, match=r'`load` changed .*tables.*"rerun".*"skip"'):
            await run()
        assert (world.ran, len(world.provider.answered)) == (["load"], 1)
        await run(on_replay=option)
        expected = (["load", "load", "show"], "{'table 0': '2024'}") if option == "rerun" else (["load", "show"], "{}")
        assert (world.ran, world.last.results[1].text) == expected
        assert "load #1" in world.last.results[0].text

    async def test_on_replay_added_to_an_sdks_own_tool(self, world: World, given: str) -> None:
        """Core's `tool(on_replay=...)` counts under the SDK's own decorator, even if it is added after the crash"""
        driver = self.driver

        async def run(**options: Any) -> None:
            tools = core_tool(driver.with_state(load), **options), driver.with_state(show)
            await world.run_with(self._agent(*map(driver.native_tool, tools)) | {given: Booking()})

        world.script = in_turns([Call("load", {"order": "2024"})], [Call("show", {"order": "all"})])
        await world.crash(2, run())
        with pytest.raises(UnstorableResultError, match="`load` changed"):
            await run()
        await run(on_replay="rerun")
        assert (world.ran, world.last.results[1].text) == (["load", "load", "show"], "{'table 0': '2024'}")

    async def test_state_is_loaded_again_in_code_mode(self, world: World, given: str) -> None:
        """A tool with `on_replay="rerun"` runs again within a snippet that has finished, and no other tool does"""
        tool = self.driver.adapter.tool

        async def run() -> Booking:
            tools = [tool(self.driver.with_state(load), on_replay="rerun"), tool(self.driver.with_state(book))]
            await world.run(tools=tools, code_mode=True, run_id="booking", **{given: (state := Booking())})
            return state

        world.script = once("run_code", {"code": "await load('2024')\nawait book('7')"})
        await world.crash(3, run())
        state = await run()
        assert (state.count, list(state.tables), world.ran) == (1, ["table 0"], ["load", "book", "load"])

    async def test_tool_that_loads_is_run_again(self, world: World) -> None:
        """A replay runs a tool with `on_replay="rerun"` again, and the model sees its recorded result"""
        tools = [self.driver.adapter.tool(_ledger.lookup, on_replay="rerun"), _ledger.reserve]
        world.script = calling("lookup", "reserve")
        await world.crash(4, world.run(tools=tools, run_id="booking"))
        await world.run(tools=tools, run_id="booking")
        assert (world.ran, len(world.provider.answered)) == (["lookup", "reserve", "lookup"], 3)
        assert "lookup #1" in world.last.results[0].text
