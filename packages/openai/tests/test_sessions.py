import asyncio
import uuid

import agents
import openai
import pytest

from flyteplugins.agents.core import DriftError, Runs
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.core.testing._world import calling
from flyteplugins.agents.openai import Runner, run_agent


class ListSession:
    """Only the protocol. `after_write` is called once the items are in the session."""

    session_id, session_settings = "chat", None

    def __init__(self, after_write=lambda: None):
        self.items, self.after_write = [], after_write

    async def get_items(self, limit=None):
        return self.items[-limit:] if limit else list(self.items)

    async def add_items(self, items):
        self.items += items
        self.after_write()

    async def pop_item(self):
        return self.items.pop() if self.items else None

    async def clear_session(self):
        self.items = []


def support(world):
    return world.driver.agent("support", tools=[agents.function_tool(_ledger.lookup)])


def script(asked):
    if not asked.tools:
        return Reply(text=f"Summary {asked.nonce}.")
    return Reply(calls=[Call("lookup", {"order": asked.nonce})]) if asked.turn == 1 else Reply(text=asked.nonce)


def compacting(session):
    def is_long(state):
        return len(state["compaction_candidate_items"]) > 5

    client = openai.AsyncOpenAI(max_retries=0, http_client=openai.DefaultAsyncHttpx2Client())
    return agents.OpenAIResponsesCompactionSession(
        "chat", session, client=client, model="gpt-4.1", should_trigger_compaction=is_long
    )


def on_disk(world, **options):
    return agents.SQLiteSession("chat", world.folder / "chat.db", **options)


SESSIONS = {
    "on disk": on_disk,
    "compacting, in memory": lambda _: compacting(agents.SQLiteSession("chat")),
    "compacting, on disk": lambda world: compacting(on_disk(world)),
    "in memory": lambda _: ListSession(),
    "limited": lambda world: on_disk(world, session_settings=agents.SessionSettings(limit=6)),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.exhaustive] if i > 1 else []) for i, kind in enumerate(SESSIONS)]
)
async def test_session_ends_as_in_the_bare_sdk(like_bare, kind):
    async def program(run, world):
        session = SESSIONS[kind](world)
        results = [await run(support(world), prompt, session=session) for prompt in ("Yes.", "Yes.", "No.")]
        return await session.get_items(100), [result.context_wrapper.usage.total_tokens for result in results]

    _, (items, _) = await like_bare(program, script)
    assert any(item.get("type") == "compaction" for item in items) == kind.startswith("compacting")


@pytest.mark.parametrize("write", [1, 2, 3])
async def test_write_that_was_not_noted_is_not_repeated(world, write):
    def count():
        writes.append(True)
        if len(writes) == write:
            world.crash_now()

    world.script, writes = script, []
    session = ListSession(count)
    session.items = [{"content": "Yes.", "role": "user"}]  # An earlier message, which looks like this run's.
    await world.crash(None, Runner.run(support(world), "Yes.", session=session, run_id="r"))
    result = await Runner.run(support(world), "Yes.", session=session, run_id="r")
    assert (session.items, len(writes), world.steps) == (result.to_input_list(), 3, 3)


async def test_items_reach_the_session_as_they_happen_and_a_resume_keeps_its_history(world):
    world.script, session, other = script, ListSession(), {"content": "Meanwhile.", "role": "user"}
    await world.crash(2, run_agent("Hi.", agent=support(world), session=session, run_id="r"))
    written = list(session.items)
    assert [item.get("type") for item in written] == [None, "reasoning", "function_call", "function_call_output"]
    session.items.append(other)
    await run_agent("Hi.", agent=support(world), session=session, run_id="r", on_drift="raise")
    assert (world.last.prompts, session.items[:5], len(session.items)) == (["Hi."], [*written, other], 7)


async def test_retry_after_an_error_adds_the_message_once(world):
    world.script, session = lambda _: Failure(500), ListSession()
    with pytest.raises(openai.InternalServerError):
        await Runner.run(support(world), "Hi.", session=session, run_id="r")
    world.script = script
    assert (await Runner.run(support(world), "Hi.", session=session, run_id="r")).to_input_list() == session.items


async def test_each_session_has_its_own_runs(world):
    async def program():
        sessions = [agents.SQLiteSession(name) for name in order]
        agent = support(world)  # A task has its own event loop, and a client works on one loop only.
        results = await asyncio.gather(*(Runner.run(agent, "Hi.", session=session) for session in sessions))
        return {name: result.final_output for name, result in zip(order, results, strict=True)}

    world.script, agent, order = (
        lambda asked: Reply(text=str(len(world.provider.exchanges))),
        support(world),
        ["a", "b"],
    )
    first = await world.in_task(program)
    order.reverse()
    assert (await world.in_task(program), len(world.provider.answered)) == (first, 2)
    await Runner.run(agent, "Hi.", session=agents.SQLiteSession("a"), run_id="r")
    with pytest.raises(DriftError, match="another conversation"):
        await Runner.run(agent, "Hi.", session=agents.SQLiteSession("b"), run_id="r")


async def test_providers_conversation_is_a_session_too(world):
    class Conversation(ListSession, agents.OpenAIConversationsSession):
        def __init__(self, name, *items):
            super().__init__()
            self.session_id, self.items = name, list(items)

    world.script, session = lambda _: Reply(text="Hello."), Conversation("conv_1")
    for _ in range(2):
        await Runner.run(support(world), "Hi.", session=session, run_id="r")
    assert ["id" in item for item in session.items] == [False, True, False]  # The SDK drops a message's id for it.
    await Runner.run(support(world), "And?", session=session, run_id="next")
    with pytest.raises(DriftError, match="another conversation"):  # An empty one must not get this one's history.
        await Runner.run(support(world), "And?", session=Conversation("conv_3"), run_id="next")
    other = Conversation("conv_2", {"role": "user", "content": "Private."})
    with pytest.raises(DriftError, match="another conversation"):
        await Runner.run(support(world), "Hi.", session=other, run_id="r")


async def test_fork_leaves_the_session_alone(world):
    world.script, session = script, ListSession()
    await Runner.run(support(world), "Hi.", session=session, run_id="r")
    before, fork = list(session.items), await Runs().fork("r", at="turn-2")
    await Runner.run(support(world), "Hi.", session=session, run_id=fork.id)
    assert (session.items, world.last.prompts, world.steps) == (before, ["Hi."], 4)


async def test_agent_tool_may_have_a_session(like_bare):
    async def program(run, world):
        tool = support(world).as_tool("ask", "Ask.", session=(session := on_disk(world)))
        await run(world.driver.agent("front", tools=[tool]), "Hi.")
        return await session.get_items()

    def outer(asked):
        return Reply(text="Done.") if asked.results else Reply(calls=[Call("ask", {"input": "Well?"})])

    await like_bare(program, lambda asked: outer(asked) if "ask" in asked.tools else calling("lookup")(asked))


async def seeded(session, text):
    await session.add_items([{"role": "system", "content": text}])
    return session


async def test_session_in_memory_is_refilled_although_it_starts_differently(world):
    async def chat(session):
        for number in range(2):
            await Runner.run(support(world), "Yes.", session=session, run_id=f"r{number}")
        return (await session.get_items())[1:]

    world.script = script
    first = await chat(await seeded(agents.SQLiteSession("chat"), "It is noon."))
    restarted = await seeded(agents.SQLiteSession("chat"), "It is one.")
    assert (await chat(restarted), await chat(restarted), len(first), world.steps) == (first, first, 12, 6)


@pytest.mark.exhaustive
async def test_session_that_was_found_empty_gets_every_run_back_in_any_order(world):
    async def chat(prompts):
        session = ListSession()
        for prompt in prompts:
            await Runner.run(support(world), prompt, session=session, run_id=prompt)
        return sorted(map(str, session.items))

    world.script = script
    assert await chat("abc") == await chat("acb")


@pytest.mark.exhaustive
async def test_write_that_may_be_lost_gets_a_warning(world, caplog):
    world.script = script
    for text in ("It is noon.", "It is one."):
        await Runner.run(support(world), "Hi.", session=await seeded(ListSession(), text), run_id="r")
    assert caplog.text.count("lacks items that an earlier attempt wrote") == 1


def note_taker(world, session, undoes=False):
    async def note(order: str) -> str:
        receipt = await _ledger.lookup(order)
        if undoes:
            await session.pop_item()
        await session.add_items([{"role": "system", "content": "Noted."}])
        return receipt

    return world.driver.agent("support", tools=[agents.function_tool(note)])


def noting(asked):
    return Reply(calls=[Call("note", {"order": asked.nonce})]) if asked.turn == 1 else Reply(text=asked.nonce)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["in memory", "on disk", "compacting, in memory"])
async def test_what_a_tool_adds_to_the_session_is_there_once(like_bare, kind):
    async def program(run, world):
        session = SESSIONS[kind](world)
        for prompt in ("Yes.", "Yes.", "No."):
            await run(note_taker(world, session), prompt, session=session)
        return await session.get_items(100)

    bare, _ = await like_bare(program, lambda asked: noting(asked) if asked.tools else Reply(text="Summary."))
    assert "Noted." in bare.provider.answered[2].conversation.instructions


@pytest.mark.exhaustive
async def test_what_a_tool_removes_from_the_session_stays_removed(like_bare):
    async def program(run, world):
        session = ListSession()
        for prompt in ("Yes.", "No."):
            await run(note_taker(world, session, undoes=True), prompt, session=session)
        return session.items

    _, items = await like_bare(
        program,
        lambda asked: (
            Reply(text="Done.")
            if len(asked.results) > len(asked.answers)
            else Reply(calls=[Call("note", {"order": "7"})])
        ),
    )
    assert {"role": "user", "content": "Yes."} not in items


@pytest.mark.parametrize("seeds", [("Noon.", "Noon."), ("Noon.", "One.")])
async def test_items_of_parallel_tools_come_back_once_each(world, seeds):
    world.script, held = in_turns([Call("note", {"order": str(number)}) for number in range(3)]), []
    for seed in seeds:
        session = await seeded(agents.SQLiteSession("chat"), seed)
        await Runner.run(note_taker(world, session), "Hi.", session=session, run_id="r")
        held.append((await session.get_items())[1:])
    assert (held[1], held[1].count({"role": "system", "content": "Noted."}), world.steps) == (held[0], 3, 5)


@pytest.mark.exhaustive
async def test_sessions_of_a_handoff_and_of_an_agent_tool_come_back(like_bare):
    async def program(run, world):
        session, inner = ListSession(), ListSession()

        async def on_handoff(_):
            await session.add_items([{"role": "system", "content": "Escalated."}])

        ask = world.driver.agent("expert").as_tool("ask", "Ask.", session=inner)
        handoff = agents.handoff(world.driver.agent("desk", tools=[ask]), on_handoff=on_handoff)
        await run(world.driver.agent("front", handoffs=[handoff]), "Hi.", session=session)
        return session.items, inner.items

    outer = in_turns([Call("transfer_to_desk")], *[[Call("ask", {"input": "Well?"})]] * 2)
    _, (items, inner) = await like_bare(program, lambda asked: outer(asked) if asked.tools else Reply(text="Yes."))
    assert (items[1]["content"], len(inner)) == ("Escalated.", 6)


@pytest.mark.exhaustive
async def test_session_id_that_is_new_at_each_start_never_repeats_a_call(world):
    async def program(**options):
        session = agents.SQLiteSession(uuid.uuid4().hex)
        await Runner.run(support(world), "Hi.", session=session, **options)
        return await session.get_items()

    world.script = script
    first = await world.in_task(program)
    with pytest.raises(DriftError, match=r'another session_id.*on_drift="continue"'):
        await world.in_task(program)
    assert (await world.in_task(lambda: program(on_drift="continue")), world.steps) == (first, 3)
