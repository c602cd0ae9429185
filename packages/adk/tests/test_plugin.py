"""`FlyteDurability` under the user's own runner: which run a message belongs to, and what its session gets."""

import asyncio
import contextlib
import time
import uuid

import pytest
from google.adk.agents import ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event, EventActions
from google.adk.plugins import BasePlugin, ReflectAndRetryToolPlugin
from google.adk.plugins.save_files_as_artifacts_plugin import SaveFilesAsArtifactsPlugin
from google.adk.runners import InMemoryRunner
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from flyteplugins.agents.adk import FlyteDurability, tool
from flyteplugins.agents.core import Budget, BudgetExceededError, ConfigError, DriftError, OutcomeUnknownError, Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._world import calling

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")


def one_refund_for_each_message(conversation):
    if conversation.prompts[-1] == "Go." and len(conversation.results) < conversation.prompts.count("Go."):
        return Reply(calls=[Call("refund", {"order": conversation.nonce})])
    return Reply(text=f"Done: {conversation.nonce}")


def support(world, **options):
    world.script = one_refund_for_each_message
    return lambda: world.driver.agent("support", **{"tools": [tool(_ledger.refund)], **options})


async def statuses():
    return [run.status for run in reversed(await Runs().list())]


async def test_unfinished_message_resumes_and_finished_one_is_a_new_run(world, chat):
    talk = chat(support(world), service=SqliteSessionService(str(world.folder / "sessions.db")))
    await world.crash(2, talk.send())
    before = (await talk.session()).events
    assert [event.author for event in before] == ["user", "support", "support"]

    events = await talk.send()
    after = (await talk.session()).events
    assert (world.ran, world.steps, after[:3]) == (["refund"], 3, before)
    assert [(event.id, event.invocation_id) for event in events] == [(e.id, before[0].invocation_id) for e in after[1:]]

    await talk.send()
    assert (world.ran, len((await talk.session()).events)) == (["refund"] * 2, 8)
    assert await statuses() == ["finished"] * 2


async def test_another_message_sees_what_has_happened_and_ends_the_chance_to_resume(world, chat):
    talk = chat(support(world))
    await world.crash(2, talk.send())
    await talk.send("Did it work?")
    assert (len(world.last.results), world.ran) == (1, ["refund"])
    await talk.send()
    assert list(world.last.prompts) == ["Go.", "Did it work?", "Go."]


@pytest.mark.exhaustive
async def test_unfinished_message_that_was_rewound_is_a_new_run_which_can_resume(world, chat):
    talk = chat(support(world))
    await world.crash(2, talk.send())
    invocation_id = (await talk.session()).events[0].invocation_id
    await talk.runner().rewind_async(**talk.where, rewind_before_invocation_id=invocation_id)
    await world.crash(4, talk.send())
    await talk.send()
    await talk.send("Thanks.")
    assert (list(world.last.prompts), len(world.last.results), len(world.ran)) == (["Go.", "Thanks."], 1, 2)


async def test_other_sessions_and_users_have_runs_of_their_own(world, chat):
    talk = chat(support(world))
    await world.crash(2, talk.send())
    for where in ({"user_id": "v", "session_id": "s"}, {"user_id": "u", "session_id": "t"}):
        talk.where = where
        await talk.send()
    assert world.ran == ["refund"] * 3


async def test_program_with_a_session_in_memory_replays_only_after_a_crash(world, chat):
    async def program():
        talk = chat(support(world), on_drift="raise")
        return [(await talk.send(text))[-1].content.parts[-1].text for text in ("Go.", "Hello.", "Go.")]

    await world.crash(6, program())
    await program()
    assert (world.ran, world.steps) == (["refund"] * 2, 7)
    await program()
    assert world.steps == 14


async def test_program_that_makes_its_session_anew_for_each_message_resumes_the_unfinished_one(world, chat):
    async def program():
        for text in ("Hello.", "Go."):
            await chat(support(world)).send(text)

    await world.crash(3, program())
    await program()
    assert (world.ran, await statuses()) == (["refund"], ["finished"] * 3)


async def script_with_random_sessions(world, **options):
    """Has the same conversation in two sessions, and gives the answers."""
    runner = InMemoryRunner(app=App(name="shop", root_agent=support(world)(), plugins=[FlyteDurability(**options)]))
    answers = []
    for _ in range(2):
        where = {"user_id": "u"}
        where["session_id"] = (await runner.session_service.create_session(app_name="shop", **where)).id
        for text in ("Go.", "Hello.", "Go."):
            events = [event async for event in runner.run_async(**where, new_message=types.UserContent(text))]
            answers.append(events[-1].content.parts[-1].text)
    return answers


async def test_run_id_names_every_message_of_a_script_whose_sessions_have_random_ids(world, caplog):
    def script():
        return script_with_random_sessions(world, run_id="demo", on_drift="raise")

    await world.crash(9, script())
    answers = await script()
    assert (world.ran, world.steps, len(set(answers))) == (["refund"] * 4, 14, 6)
    assert (await script(), world.steps) == (answers, 14)
    assert ((await Runs().list())[-1].id, await statuses()) == ("demo", ["finished"] * 6)
    assert "random id" not in caplog.text


@pytest.mark.exhaustive
async def test_message_that_failed_under_a_run_id_resumes_in_the_same_process(world, chat):
    talk = chat(support(world), run_id="demo")
    runner = talk.runner()
    talk.runner = lambda: runner
    await talk.send("Hello.")
    with pytest.raises(BudgetExceededError):
        await talk.send(budget=Budget(turns=1))
    await talk.send()
    assert (world.ran, len((await talk.session()).events), await statuses()) == (["refund"], 6, ["finished"] * 2)


@pytest.mark.exhaustive
async def test_session_that_no_restart_can_find_is_warned_of_once(world, caplog):
    await script_with_random_sessions(world)
    assert (caplog.text.count("has a random id"), world.steps) == (1, 14)


async def test_break_in_the_middle_leaves_the_run_and_break_at_the_answer_ends_it(world, chat):
    talk = chat(support(world))
    async for _ in talk.stream():
        break
    assert world.ran == []
    for refunds in (1, 2):
        async for event in talk.stream():
            if event.is_final_response():
                break
        assert (len(world.ran), world.steps) == (refunds, 3 * refunds)
    await talk.send("Thanks.")
    assert await statuses() == ["finished"] * 3


async def test_break_at_an_answer_that_is_not_the_last_does_not_end_the_run(world, chat):
    world.script = lambda conversation: Reply(text=conversation.nonce)
    talk = chat(lambda: SequentialAgent(name="line", sub_agents=[world.driver.agent(name) for name in "ab"]))
    async with contextlib.aclosing(talk.stream()) as events:
        assert (await anext(events)).is_final_response()
    assert [event.author for event in await talk.send()] == ["a", "b"]
    assert (world.steps, len((await talk.session()).events)) == (2, 3)


def test_program_that_ends_at_the_answer_has_finished_its_run(world, chat):
    async def main():
        async for event in chat(support(world)).stream():
            if event.is_final_response():
                return

    asyncio.run(main())
    assert asyncio.run(statuses()) == ["finished"]


async def test_abort_signal_leaves_a_run_that_the_same_message_resumes(world, chat):
    talk, signal = chat(support(world)), asyncio.Event()
    async for event in talk.stream(abort_signal=signal):
        if event.get_function_responses():
            signal.set()
    assert event.error_code == "INVOCATION_ABORTED"
    await talk.send()
    assert (world.ran, [event.error_code for event in (await talk.session()).events]) == (["refund"], [None] * 4)


async def test_resumable_app_is_resumed_by_its_invocation_id(world, chat):
    build, resumable = support(world), ResumabilityConfig(is_resumable=True)
    talk = chat(lambda: App(name="shop", root_agent=build(), resumability_config=resumable))
    await world.crash(2, talk.send())
    await talk.send(None, invocation_id=(await talk.session()).events[0].invocation_id)
    assert (world.ran, world.steps, await statuses()) == (["refund"], 3, ["finished"])


async def test_tool_that_is_not_retry_safe_is_not_repeated(world, chat):
    talk = chat(support(world, tools=[tool(_ledger.refund, retry_safe=False)]))
    world.crash_after("refund")
    await world.crash(None, talk.send())
    with pytest.raises(OutcomeUnknownError):
        await talk.send()
    await Runs().resolve((await Runs().waits())[0].id, result="Refunded.")
    await talk.send()
    assert (world.ran, len((await talk.session()).events)) == (["refund"], 4)


@pytest.mark.parametrize("state", [{"plan": "basic"}, pytest.param({"plan": "gold"}, marks=pytest.mark.exhaustive)])
async def test_retry_of_a_task_resumes_in_a_session_with_a_new_random_id(world, chat, state):
    async def body(state):
        talk = chat(support(world), session_id=str(uuid.uuid4()))
        await talk.service.create_session(app_name="shop", **talk.where, state=state)
        await talk.send()
        await talk.send()
        return len((await talk.session()).events)

    await world.crash(5, world.in_task(lambda: body({"plan": "basic"})))
    if state == {"plan": "basic"}:
        assert (await world.in_task(lambda: body(state)), world.ran) == (8, ["refund"] * 2)
    else:
        with pytest.raises(DriftError, match="starts with another state"):
            await world.in_task(lambda: body(state))


async def test_state_that_a_callback_sets_anew_is_stored_as_the_run_has_it(world, chat):
    def stamp(callback_context):
        callback_context.state["started"] = stamps[-1]

    stamps = ["first"]
    talk = chat(support(world, before_agent_callback=stamp))
    await world.crash(2, talk.send())
    stamps.append("second")
    await talk.send()
    session = await talk.session()
    assert (session.state, len(session.events)) == ({"started": "second"}, 5)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_artifacts_of_plugins_and_callbacks_get_one_version(world, chat, is_lost):
    async def log(callback_context, llm_response):
        await callback_context.save_artifact("log.txt", types.Part(text=str(time.time_ns())))

    build = support(world, after_model_callback=log)
    talk = chat(lambda: App(name="shop", root_agent=build(), plugins=[SaveFilesAsArtifactsPlugin()]))
    message = [types.Part(inline_data=types.Blob(data=b"1,2", mime_type="text/csv", display_name="a.csv")), "Go."]
    world.script = lambda c: Reply(text="Done.") if c.results else Reply(calls=[Call("refund", {"order": "1"})])
    await world.crash(2, talk.send(message))
    if is_lost:
        talk.artifacts = type(talk.artifacts)()
    await talk.send(message)
    saved = [
        await talk.artifacts.list_versions(app_name="shop", **talk.where, filename=n) for n in ("a.csv", "log.txt")
    ]
    assert (saved, world.steps) == ([[0], [0, 1]], 3)


async def test_parallel_agents_keep_the_order_in_which_they_ended(like_bare):
    def setup(world):
        world.script = lambda conversation: Reply(text=f"{len(conversation.instructions)} characters.")

        def build():
            ended = asyncio.Event()

            async def wait(callback_context):
                await ended.wait()

            left = world.driver.agent("left", output_key="last", before_agent_callback=wait)
            right = world.driver.agent("right", output_key="last", after_agent_callback=lambda **_: ended.set())
            both = ParallelAgent(name="both", sub_agents=[left, right])
            return SequentialAgent(name="line", sub_agents=[both, world.driver.agent("sum", instruction="{last}")])

        return build

    await like_bare(setup)


async def test_callback_that_reads_the_service_sees_only_what_events_have_carried(like_bare):
    async def note(callback_context, llm_request):
        callback_context.state["turns"] = callback_context.state.get("turns", 0) + 1
        service, config = (
            callback_context.get_invocation_context().session_service,
            GetSessionConfig(num_recent_events=2),
        )
        read = await service.get_session(app_name="shop", user_id="u", session_id="s", config=config)
        callback_context.state["seen"] = [read.state.get("turns"), len(read.events)]

    _, events = await like_bare(lambda world: support(world, before_model_callback=note), crashes=[2])
    assert [event.actions.state_delta.get("seen") for event in events] == [[None, 1], None, [1, 2]]


@pytest.mark.exhaustive
async def test_event_that_a_callback_adds_to_a_session_it_has_read_is_stored_once(world, chat):
    async def note(callback_context):
        service = callback_context.get_invocation_context().session_service
        read = await service.get_session(app_name="shop", **talk.where)
        await service.append_event(read, Event(author="audit", actions=EventActions(state_delta={"seen": True})))
        assert read.state == {"seen": True}

    talk = chat(support(world, before_agent_callback=note))
    await world.crash(2, talk.send())
    await talk.send()
    session = await talk.session()
    assert (session.state, [event.author for event in session.events].count("audit")) == ({"seen": True}, 1)


@pytest.mark.exhaustive
async def test_restarted_program_whose_unfinished_message_has_changed_is_warned(world, chat, caplog):
    async def program(last):
        talk = chat(support(world))
        for text in ("Hello.", last):
            await talk.send(text)

    await world.crash(3, program("Go."))
    await program("Stop.")
    assert (world.steps, caplog.text.count("may repeat that run's calls")) == (4, 1)


async def test_retry_plugin_keeps_its_count_of_failures(like_bare):
    async def refund(order: str):
        raise KeyError(await _ledger.act_async("refund"))

    def setup(world):
        world.script = calling("refund", "refund")
        agent = world.driver.agent("support", tools=[refund])
        return lambda: App(name="shop", root_agent=agent, plugins=[ReflectAndRetryToolPlugin()])

    _, events = await like_bare(setup, crashes=[3])
    assert [result.response["retry_count"] for event in events for result in event.get_function_responses()] == [1, 2]


async def test_runner_takes_our_keywords_for_one_message_and_leaves_the_app_alone(world, chat):
    talk = chat(support(world), labels={"shop": "north"})
    runner = talk.runner()
    agent, message = runner.agent, types.UserContent("Go.")
    assert len([event async for event in runner.run_async(**talk.where, new_message=message, run_id="one")]) == 3
    assert (await Runs().get("one")).labels == {"shop": "north"}
    assert (runner.agent, runner.session_service, runner.plugin_manager.plugins) == (
        agent,
        talk.service,
        runner.app.plugins,
    )


def test_sync_run_is_recorded(world, chat):
    talk = chat(support(world))
    assert len(list(talk.runner().run(**talk.where, new_message=types.UserContent("Go.")))) == 3
    assert asyncio.run(statuses()) == ["finished"]


async def test_run_agent_takes_the_options_of_the_apps_plugin(world):
    app = App(name="shop", root_agent=support(world)(), plugins=[FlyteDurability(labels={"shop": "north"})])
    await world.run_with({"agent": app, "run_id": "one"}, "Go.")
    assert [(run.id, run.labels) for run in await Runs().list()] == [("one", {"shop": "north"})]


async def test_plugin_that_cannot_record_says_so(world):
    with pytest.raises(TypeError, match="memory_key"):
        FlyteDurability(memory_key="ann")
    runner = InMemoryRunner(app=App(name="shop", root_agent=support(world)(), plugins=[BasePlugin("other")]))
    runner.plugin_manager.register_plugin(FlyteDurability())
    with pytest.raises(RuntimeError, match="added after this runner had been built") as raised:
        await runner.run_debug("Go.", quiet=True)
    assert (type(raised.value.__cause__), world.steps) == (ConfigError, 0)
