"""Under the plug-in, a caller gets the records of its own request, and never those of another."""

import uuid

import pytest
from google.adk.agents import BaseAgent
from google.adk.apps import App
from google.adk.events import Event
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from flyteplugins.agents.adk import FlyteDurability, tool
from flyteplugins.agents.core import DriftError, Runs
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.core.testing._world import calling

pytestmark = pytest.mark.exhaustive


def support(world):
    world.script = calling("refund")
    return lambda: world.driver.agent("support", tools=[tool(_ledger.refund)])


@pytest.mark.parametrize("other", ["user_id", "session_id"])
@pytest.mark.parametrize("name", [lambda: str(uuid.uuid4()), lambda: f"id-{uuid.uuid4().hex[:6]}"])
async def test_run_id_is_refused_to_another_user_or_session(world, chat, other, name):
    talk = chat(support(world), run_id="fixed")
    first = talk.where = {"user_id": name(), "session_id": name()}
    answer = (await talk.send())[-1].content
    talk.where = first | {other: name()}
    with pytest.raises(DriftError, match="run_id="):
        await talk.send()
    assert not getattr(await talk.session(), "events", None)
    talk.where = first
    assert ((await talk.send())[-1].content, world.ran) == (answer, ["refund"])


async def test_script_whose_sessions_are_stored_can_say_that_its_new_session_is_the_same_work(world, chat):
    talk = chat(support(world), run_id="fixed", session_id=str(uuid.uuid4()))
    await world.crash(2, talk.send())
    talk.where["session_id"] = str(uuid.uuid4())
    await talk.send(on_drift="continue")
    assert (world.ran, world.steps) == (["refund"], 3)


async def test_named_run_that_failed_is_not_given_to_another_session(world):
    runner = InMemoryRunner(app=App(name="shop", root_agent=support(world)(), plugins=[FlyteDurability(run_id="x")]))
    script = world.script
    world.script = lambda conversation: Failure(400) if conversation.results else script(conversation)

    async def send():
        session = await runner.session_service.create_session(app_name="shop", user_id="u")
        return [
            e async for e in runner.run_async(user_id="u", session_id=session.id, new_message=types.UserContent("Go."))
        ]

    with pytest.raises(Exception, match="scripted failure"):
        await send()
    world.script = script
    with pytest.raises(DriftError, match="belongs to the session"):
        await send()


class Delegating(BaseAgent):
    async def _run_async_impl(self, ctx):
        async for event in self.sub_agents[0].run_async(ctx):
            yield event
        await _ledger.act_async("afterwards")


class Answering(BaseAgent):
    async def _run_async_impl(self, ctx):
        yield Event(author=self.name, content=types.ModelContent(await _ledger.act_async("refund")))
        await _ledger.act_async("afterwards")


@pytest.mark.parametrize("kind", [Delegating, Answering])
async def test_break_at_a_custom_agents_answer_finishes_the_run(world, chat, kind):
    def script(conversation):
        is_due = len(conversation.results) < len(conversation.prompts)
        return Reply(calls=[Call("refund", {"order": "7"})]) if is_due else Reply(text="Done.")

    build, world.script = support(world), script
    talk = chat(lambda: kind(name="desk", sub_agents=[build()]))
    for _ in range(3):
        async for event in talk.stream():
            if event.is_final_response():
                break
    assert (world.ran, [run.status for run in await Runs().list()][1:]) == (["refund"] * 3, ["finished"] * 2)


def needs_manager(world):
    def ask_manager(order: str):
        return {"status": "pending"}

    def script(conversation):
        last = conversation.results[-1].text if conversation.results else None
        if last is None or "approved" in last:
            return Reply(calls=[Call("refund" if last else "ask_manager", {"order": "7"})])
        return Reply(text=last)

    world.script = script
    return lambda: world.driver.agent("desk", tools=[LongRunningFunctionTool(ask_manager), tool(_ledger.refund)])


@pytest.mark.parametrize("options", [{}, {"run_id": "demo"}])
async def test_answer_that_is_sent_again_with_another_time_resumes_its_run(world, chat, options):
    async def program(time):
        talk = chat(needs_manager(world), on_drift="raise", **options)
        runner = talk.runner()
        talk.runner = lambda: runner
        await talk.answer(await talk.send(), {"status": "approved", "note": f"Signed at {time}"})

    await world.crash(4, program(1712.250731))
    await program(1730.918273)
    assert (world.ran, world.steps, "1712.250731" in world.last.results[0].text) == (["refund"], 5, True)


async def test_another_answer_to_the_same_call_does_not_get_the_first_ones_turn(world, chat):
    async def program(status):
        talk = chat(needs_manager(world))
        return await talk.answer(await talk.send(), {"status": status, "note": "Signed at 1712.250731"})

    await world.crash(3, program("approved"))
    assert ("rejected" in (await program("rejected"))[-1].content.parts[-1].text, world.ran) == (True, [])
