"""A conversation that outlives its runs."""

import asyncio
from typing import Any
from unittest import mock

import pytest

from ... import ConfigError, delete_memory, read_memory
from ..._journal import conversations
from ...adapter import Memory, RunOptions, open_run
from .._provider import Call, Conversation, Reply
from .._world import World
from .base import Scenarios
from .running import Verdict


def helpful(conversation: Conversation) -> Reply:
    """Looks up each prompt, and then answers it."""
    prompt = conversation.prompts[-1]
    if conversation.turn == 1:
        return Reply(calls=[Call("lookup", {"order": prompt})])
    return Reply(text=f"About {prompt}.")


class Memories(Scenarios):
    """Memory"""

    @pytest.fixture
    def chat(self, world: World) -> Any:
        world.script = helpful
        return lambda prompt, **keywords: world.run(prompt, **{"memory_key": "ann", "run_id": prompt} | keywords)

    async def test_conversation_survives_a_crash_at_every_step(self, world: World, chat: Any) -> None:
        """A conversation goes on across runs, and neither a crash nor a replay doubles an exchange"""
        for step, prompt in enumerate("abc"):
            await world.crash(world.steps + step, chat(prompt))
            await chat(prompt, on_drift="raise")
            await chat(prompt, on_drift="raise")
        await chat("d", durable=False, run_id=None)
        last = world.last
        assert (last.prompts, last.answers) == (list("abcd"), ["About a.", "About b.", "About c."])
        assert [result.args["order"] for result in last.results] == list("abcd")
        assert (world.steps, world.provider.refused, len(await read_memory("ann"))) == (12, [], 4)

    async def test_interrupted_run_leaves_no_half_exchange(self, world: World, chat: Any) -> None:
        """A run that is killed or cancelled in a tool leaves nothing, and the next run's history is valid"""
        await chat("a")
        await world.crash(world.steps + 1, chat("killed"))
        started = asyncio.Event()

        async def lookup(order: str) -> str:
            """Never finish."""
            started.set()
            return await asyncio.Future[str]()

        running = asyncio.ensure_future(chat("cancelled", tools=[lookup]))
        await started.wait()
        running.cancel()
        await asyncio.wait([running])
        await chat("b")
        assert (world.last.prompts, world.provider.refused) == (["a", "b"], [])

    async def test_window_never_splits_an_exchange(self, world: World, chat: Any) -> None:
        """No window, from 0 to 5, holds half a pair or a lone reasoning item, and the instructions stay"""
        said = list("abc")
        for prompt in said:
            await chat(prompt)
        for size in range(6):
            await chat(f"n{size}", memory_window=size, instructions="Be brief.")
            said.append(f"n{size}")
            assert world.last.prompts == [result.args["order"] for result in world.last.results] == said[-size - 1 :]
            assert world.last.instructions.count("Be brief.") == 1
        assert world.provider.refused == []

    async def test_two_writers_and_a_crash_just_after_saving(self, world: World, chat: Any) -> None:
        """Two runs on one key both keep their exchanges whole, and one that dies just after saving saves once"""
        await asyncio.gather(chat("a"), chat("b"))
        add = conversations.add

        async def add_and_die(*arguments: Any, **keywords: Any) -> None:
            await add(*arguments, **keywords)
            world.crash_now()
            await asyncio.Future()

        with mock.patch.object(conversations, "add", add_and_die):
            await world.crash(None, chat("c"))
        assert len(await read_memory("ann")) == 3
        await chat("c")
        await chat("d")
        last = world.last
        assert sorted(last.prompts) == list("abcd")
        assert last.answers == [f"About {prompt}." for prompt in last.prompts[:3]]
        assert ([result.args["order"] for result in last.results], world.provider.refused) == (last.prompts, [])

    async def test_retry_sees_the_conversation_as_it_first_was(self, world: World, chat: Any) -> None:
        """A retry sees the conversation as its first attempt did, and a replay does not bring back a deleted one"""
        await world.crash(2, chat("a"))
        await chat("b")
        await chat("a", on_drift="raise")
        assert world.last.prompts == ["a"]
        assert await delete_memory("ann") == 2
        await chat("a")
        assert await read_memory("ann") == []

    async def test_runs_outlive_their_deleted_conversation(self, world: World, chat: Any) -> None:
        """After a conversation is deleted, a finished run keeps its answer and an unfinished one resumes"""
        await chat("a")
        answer = (await chat("b")).output
        await world.crash(world.steps + 2, chat("c"))
        assert await delete_memory("ann") == 2
        assert (await chat("b", on_drift="raise")).output == answer
        await chat("c", on_drift="raise")
        assert (world.last.prompts, world.steps) == (list("abc"), 9)

    async def test_runs_do_not_copy_their_conversation(self, world: World, chat: Any) -> None:
        """Later runs store no further copy of an exchange, so a conversation's storage is linear"""
        world.script, first = lambda _: Reply(text="Noted."), "My number is 314159."
        await chat(first, run_id="first", tools=[])
        copies = world.stored().count(first.encode())
        for prompt in "ab":
            await chat(prompt, tools=[])
        assert (world.last.prompts[0], world.stored().count(first.encode())) == (first, copies)

    async def test_typed_output_is_remembered(self, world: World, chat: Any) -> None:
        """An exchange that ended in typed output is a valid history"""
        world.script = lambda _: Reply(output={"approved": True, "reference": "R-41"})
        await chat("a", output_type=Verdict, tools=[])
        world.script = helpful
        await chat("b")
        assert (world.last.prompts, world.provider.refused) == (["a", "b"], [])
        assert "R-41" in str(world.provider.exchanges[-1].body)

    async def test_other_sdks_conversation_is_refused(self, world: World, chat: Any) -> None:
        """A key that another SDK wrote is a clear error"""
        options = RunOptions(memory_key="ann", durable=False)
        async with open_run(sdk="other", name="a", input="Hi.", options=options) as run:
            run.finish(None, None, Memory(["Hi."]))
        with pytest.raises(ConfigError, match="'ann' was written by the other adapter"):
            await chat("a")
        assert world.provider.exchanges == []
