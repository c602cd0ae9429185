"""Pydantic AI's own conformance suite for durable engines."""

import contextlib
import json
import os
import sqlite3

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from flyteplugins.agents.pydanticai import FlyteDurability

# Scenarios that fail, each with the reason. The support table shows them.
UNSUPPORTED = {}

RUN_ID = "engine-suite"


class Engine:
    """Recovers a run by starting it again on its journal, from which a crash may have cut the later steps."""

    name = "Flyte"

    def __init__(self, world):
        self._world = world

    def durability(self):
        return FlyteDurability(run_id=RUN_ID, on_drift="raise")

    async def run(self, agent, prompt):
        self._start = lambda: agent.run(prompt)
        return await self._attempt()

    async def recover(self, run, *, after=None):
        if after is not None:
            with self._journal() as db, db:
                db.execute("DELETE FROM entries WHERE position > ?", [self._units()[after - 1][0]])
                db.execute("UPDATE runs SET length = (SELECT count(*) FROM entries), finished = 0")
            assert len(self._units()) == after
        return await self._attempt()

    async def _attempt(self):
        try:
            output = (await self._start()).output
        except Exception as error:  # noqa: BLE001 - the suite takes a run's error as its output
            output = error
        return EngineRun(RUN_ID, output, units=[path for _, path in self._units()])

    def _journal(self):
        return contextlib.closing(sqlite3.connect(self._world.journal))

    def _units(self):
        with self._journal() as db:
            entries = [
                (at, json.loads(body)) for at, body in db.execute("SELECT position, body FROM entries ORDER BY 1")
            ]
        return [(at, entry["path"]) for at, entry in entries if entry["kind"] in ("turn", "outcome")]


class TestFlyte(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, world):
        os.environ["PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS"] = "1"  # The world puts the environment back.
        return Engine(world)

    def marks(self, name):
        return [pytest.mark.xfail(reason=UNSUPPORTED[name], strict=True)] if name in UNSUPPORTED else []


def test_only_real_scenarios_are_declared():
    assert UNSUPPORTED.keys() <= {*TestFlyte.cases, *TestFlyte.scenarios}
