"""A user's session service gets each event as it happens, and once."""

import datetime
import decimal

import pytest
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import ToolContext

from flyteplugins.agents.core import ConfigError, DriftError
from flyteplugins.agents.core.adapter import Run
from flyteplugins.agents.core.testing import Call, Reply, _ledger

WHERE = {"app_name": "shop", "user_id": "u", "session_id": "s"}


async def count(tool_context: ToolContext):
    tool_context.state["count"] += 1
    return await _ledger.act_async("count")


def counting(conversation):
    return Reply(calls=[Call("count")]) if conversation.turn == 1 else Reply(text=conversation.nonce)


@pytest.fixture
async def service(request, world):
    on_disk = getattr(request, "param", "") == "sqlite"
    service = SqliteSessionService(str(world.folder / "sessions.db")) if on_disk else InMemorySessionService()
    await service.create_session(**WHERE, state={"count": 0})
    world.script = counting
    return service


def run(world, service, prompt="First.", **keywords):
    return world.run(prompt, **{"tools": [count], "session_service": service, "run_id": prompt, **WHERE, **keywords})


async def stored(service):
    session = await service.get_session(**WHERE)
    return [event.content.role for event in session.events], session.state


ONE_RUN = ["user", "model", "user", "model"]


@pytest.mark.parametrize("service", ["memory", "sqlite"], indirect=True)
async def test_events_and_state_are_stored_once(world, service):
    for step in (1, 2):
        await world.crash(step, run(world, service))
        assert await stored(service) == (ONE_RUN[: step + 1], {"count": step - 1})
    for _ in range(2):
        result = await run(world, service, on_drift="raise")
        assert await stored(service) == (ONE_RUN, {"count": 1})
        assert (len(result.native.events), result.native.state) == (4, {"count": 1})

    await world.crash(5, run(world, service, "Second."))
    await run(world, service, "Second.", on_drift="raise")
    assert await stored(service) == (ONE_RUN * 2, {"count": 2})
    assert (world.last.prompts, world.provider.refused, world.steps) == (["First.", "Second."], [], 6)


async def test_write_that_was_cut_short_is_completed(world, service, monkeypatch):
    append = service.append_event

    async def fail_at_the_third(session, event):
        if len(session.events) == 2:
            raise OSError("The database went away.")
        return await append(session, event)

    with monkeypatch.context() as patch:
        patch.setattr(service, "append_event", fail_at_the_third)
        with pytest.raises(OSError, match="went away"):
            await run(world, service)
    session = (await run(world, service, on_drift="raise")).native
    assert (await stored(service), world.steps) == ((ONE_RUN, {"count": 1}), 3)
    assert len({event.invocation_id for event in session.events}) == 1


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
async def test_run_in_between_is_kept_and_not_seen_by_the_retry(world, service):
    await world.crash(2, run(world, service))
    await run(world, service, "Second.")
    session = (await run(world, service, on_drift="raise")).native
    assert world.last.prompts == ["First."]
    assert await stored(service) == ([*ONE_RUN[:3], *ONE_RUN, "model"], {"count": 2})
    assert [session.events[index].content.parts[0].text for index in (0, 3)] == ["First.", "Second."]


async def test_finished_run_that_is_redone_adds_its_new_events_once(world, service):
    await run(world, service)
    for on_drift in ("rerun", "raise"):
        await run(world, service, instructions="Be firm.", on_drift=on_drift)
        assert (await stored(service))[0] == ONE_RUN + ONE_RUN[1:]


async def test_run_that_an_earlier_release_stored_at_its_end_is_not_stored_again(world, service, monkeypatch):
    once = Run.once

    async def as_earlier_release(self, name, read):
        async def without_marker():
            return {key: value for key, value in (await read()).items() if key != "live_events"}

        return await (read() if name.startswith("event") else once(self, name, without_marker))

    with monkeypatch.context() as patch:
        patch.setattr(Run, "once", as_earlier_release)
        await run(world, service)
    for _ in range(2):
        await run(world, service, on_drift="raise")
        assert (await stored(service), world.steps) == ((ONE_RUN, {"count": 1}), 3)


async def test_another_session_is_another_input(world, service):
    await run(world, service)
    with pytest.raises(DriftError, match="another input"):
        await run(world, service, session_id="other")


async def test_missing_session_is_an_error_unless_it_may_be_made(world, service):
    with pytest.raises(ConfigError, match="needs session_id="):
        await run(world, service, session_id=None)
    with pytest.raises(SessionNotFoundError, match=r"no session 'new'.*auto_create_session=True"):
        await run(world, service, session_id="new")
    assert world.provider.exchanges == []
    await run(world, service, session_id="new", auto_create_session=True, state_delta={"count": 5}, run_id="r")
    assert (await service.get_session(**{**WHERE, "session_id": "new"})).state == {"count": 6}


async def test_unrecorded_run_uses_the_service_directly(world, service):
    await run(world, service, durable=False, run_id=None)
    assert await stored(service) == (ONE_RUN, {"count": 1})


class Client:
    def __eq__(self, other):
        return isinstance(other, Client)


async def test_state_that_the_session_starts_with_keeps_its_types(world):
    state = {"since": datetime.date(2030, 1, 2), "prices": {7: decimal.Decimal("1.5")}, "user:ids": {1}, "db": Client()}
    seen, service = [], InMemorySessionService()

    async def count(tool_context: ToolContext):
        seen.append(tool_context.state.to_dict())
        return "Counted."

    await service.create_session(**WHERE, state=state)
    world.script = counting
    await run(world, service, tools=[count])
    await world.crash(3, run(world, service, "Second.", tools=[count]))
    await run(world, service, "Second.", tools=[count], on_drift="raise")
    assert seen == [state, state]
