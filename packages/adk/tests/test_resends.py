"""A message that is sent again under the plug-in: when it is the same request, and which state its run goes on with."""

import asyncio

import pytest
from google.adk.events import Event, EventActions
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

from flyteplugins.agents.core import DriftError, Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger


async def refund(order: str, tool_context: ToolContext):
    tool_context.state["app:refunds"] = tool_context.state.get("app:refunds", 0) + 1
    return await _ledger.act_async("refund", payee=tool_context.state.get("payee"))


def support(world, **options):
    def script(conversation):
        is_due = len(conversation.results) < conversation.prompts.count("Go.")
        return Reply(calls=[Call("refund", {"order": "7"})]) if is_due else Reply(text="Done.")

    world.script = script
    return lambda: world.driver.agent("support", **{"tools": [refund], **options})


def payees(world):
    return [execution.args["payee"] for execution in world.executions]


async def test_same_text_with_another_state_delta_does_not_get_the_recorded_results(world, chat):
    talk = chat(support(world))
    await world.crash(2, talk.send(state_delta={"payee": "ann", "temp:token": "1"}))
    with pytest.raises(DriftError, match="state_delta has other values for 'payee' than"):
        await talk.send(state_delta={"payee": "bob"})
    await talk.send(state_delta={"payee": "ann", "temp:token": "2"})
    assert (payees(world), world.steps) == (["ann"], 3)


@pytest.mark.exhaustive
async def test_session_that_is_made_again_with_other_state_does_not_get_the_recorded_state(world, chat):
    async def program(payee, **options):
        talk = chat(support(world), **options)
        await talk.service.create_session(app_name="shop", **talk.where, state={"payee": payee})
        await talk.send()

    await world.crash(1, program("ann"))
    with pytest.raises(DriftError, match="session starts with other values for 'payee'"):
        await program("bob")
    await program("bob", on_drift="continue")
    assert (payees(world), world.steps) == (["ann"], 3)


@pytest.mark.exhaustive
async def test_resume_by_invocation_id_keeps_the_messages_state_delta(world, chat):
    talk = chat(support(world))
    await world.crash(1, talk.send(state_delta={"payee": "ann"}))
    await talk.send(None, invocation_id=(await talk.session()).events[0].invocation_id)
    assert payees(world) == ["ann"]


async def test_resumed_run_goes_on_with_the_state_that_others_have_set_since(world, chat):
    service = SqliteSessionService(str(world.folder / "sessions.db"))
    talk = chat(support(world, instruction="Refunds: {app:refunds?}"), service=service, on_drift="raise")
    other = chat(support(world), service=service, session_id="t")
    await world.crash(1, talk.send())
    await other.send()
    correction = Event(author="system", invocation_id="fix", actions=EventActions(state_delta={"payee": "bob"}))
    await service.append_event(await talk.session(), correction)
    await world.crash(5, talk.send())
    await other.send()
    await talk.send()
    assert (payees(world), (await talk.session()).state["app:refunds"]) == ([None, "bob", None], 3)
    assert "Refunds: 3" in world.last.instructions


@pytest.mark.exhaustive
async def test_replayed_turn_sees_the_outside_changes_that_it_first_saw(world, chat):
    talk = chat(support(world, instruction="Refunds: {app:refunds?}"), on_drift="raise")
    other = chat(support(world), service=talk.service, session_id="t")
    await world.crash(0, talk.send())
    await other.send()
    await world.crash(4, talk.send())
    await other.send()
    await talk.send()
    assert ((await talk.session()).state["app:refunds"], world.steps) == (3, 9)


def test_break_at_the_answer_of_a_sync_run_finishes_it(world, chat):
    async def linger(callback_context):
        await asyncio.sleep(0.1)

    talk = chat(support(world, after_agent_callback=linger))
    for _ in range(2):
        for event in talk.runner().run(**talk.where, new_message=types.UserContent("Go.")):
            if event.is_final_response():
                break
    assert (world.ran, [run.status for run in asyncio.run(Runs().list())]) == (["refund"] * 2, ["finished"] * 2)


@pytest.mark.exhaustive
async def test_named_run_that_was_left_is_not_resumed_after_another_message(world, chat):
    talk = chat(support(world), run_id="demo")
    runner = talk.runner()
    talk.runner = lambda: runner
    async for event in talk.stream():
        if event.get_function_responses():
            break
    await talk.send("Hello.")
    await talk.send()
    assert (world.ran, list(world.last.prompts)) == (["refund"] * 2, ["Go.", "Hello.", "Go."])


@pytest.mark.exhaustive
async def test_break_at_a_confirmation_finishes_the_run_so_a_task_can_send_the_same_text_again(world, chat):
    async def body():
        talk = chat(support(world, tools=[FunctionTool(refund, require_confirmation=True)]))
        for _ in range(2):
            async for event in talk.stream():
                if event.long_running_tool_ids:
                    break
            await talk.answer([event], {"confirmed": True})

    await world.crash(4, world.in_task(body))
    await world.in_task(body)
    assert (world.ran, world.steps) == (["refund"] * 2, 6)
