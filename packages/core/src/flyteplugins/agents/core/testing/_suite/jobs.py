"""A job streams its model requests for those who watch it, and that changes nothing else."""

import dataclasses
from typing import Any

from ... import RunResult, Runs
from .. import _jobs, _ledger
from .._driver import Keywords
from .._provider import Call, Conversation, Failure, Reply
from .._world import World, calling
from .base import Scenarios, Worlds


async def in_job(world: World, *agents: Keywords) -> list[RunResult[object]]:
    results = []

    async def body() -> None:
        for number, keywords in enumerate(agents):
            results.append(await world.run_with(keywords | {"name": f"agent_{number}"}))

    await _jobs.start(body)
    await _jobs.finished()
    return results


async def check_stream_with_a_fault(world: World, keywords: Keywords, fault: str) -> None:
    """A job whose streams have `fault`, which is a flag of `Reply`, repeats one request and takes whole answers."""
    replies = (
        Reply(text="Let me look it up.", calls=[Call("lookup", {"order": "7"})]),
        Reply(text="All done, and nothing is owed."),
    )
    flags: dict[str, Any] = {fault: True}
    world.script = lambda asked: dataclasses.replace(replies[len(asked.results)], **flags)
    (result,) = await in_job(world, keywords)
    assert (result.output, result.usage.total_tokens, world.ran) == (replies[1].text, 220, ["lookup"])
    assert [exchange.conversation.streamed for exchange in world.provider.exchanges] == [True, False, False]


class Jobs(Scenarios):
    """Jobs"""

    async def test_job_gives_the_same_results(self, worlds: Worlds) -> None:
        """A run in a job streams its requests, and has the same output, history and usage as one outside"""

        def script(conversation: Conversation) -> Reply:
            if conversation.results:
                return Reply(text="All done.", cached_tokens=20)
            return Reply(text="Let me look.", calls=[Call("lookup", {"order": "7"})], reasoning_tokens=4)

        endings = []
        for is_job in (False, True):
            with worlds() as world:
                world.script, keywords = script, world.built(tools=[_ledger.lookup], name="agent_0", run_id="order-7")
                result = (await in_job(world, keywords))[0] if is_job else await world.run_with(keywords)
                sent = dataclasses.replace(world.last, streamed=False)
                endings.append((result.output, result.usage, self.driver.final_state(result.native), sent))
                assert world.last.streamed or not is_job
        assert endings[0] == endings[1]

    async def test_job_goes_on_if_its_provider_refuses_to_stream(self, world: World) -> None:
        """A job makes plain requests if the provider refuses to stream, or the user's own model cannot"""
        script, refusal = calling("lookup"), Failure(400, "Your organization must be verified to stream this model.")
        world.script = lambda conversation: refusal if conversation.streamed else script(conversation)
        models = self.driver.plain_models("Hello.")
        first, *rest = await in_job(world, world.built(), *({"model": model} for model in models.values()))
        assert (first.usage.total_tokens, world.ran) == (220, ["lookup"])
        assert [exchange.status for exchange in world.provider.exchanges] == [400, 200, 200]
        assert {name: result.output for name, result in zip(models, rest, strict=True)} == dict.fromkeys(
            models, "Hello."
        )

    async def test_job_goes_on_if_its_provider_ignores_streams(self, world: World) -> None:
        """If a provider sends plain answers in place of streams, a job gets them and repeats at most one request"""
        replies = Reply(calls=[Call("lookup", {"order": "7"})]), Reply(text="All done.")
        world.script = lambda asked: dataclasses.replace(replies[len(asked.results)], ignores_stream=True)
        results = await in_job(world, world.built(), world.built())
        assert [result.output for result in results] == ["All done."] * 2
        assert world.ran == ["lookup"] * 2
        streamed = [exchange.conversation.streamed for exchange in world.provider.exchanges]
        assert streamed in ([True] + [False] * 4, [True] * 4)  # Google's client reads a plain answer as a stream.

    async def test_job_does_not_take_half_a_stream_for_an_answer(self, world: World) -> None:
        """If a stream ends tidily before its answer does, a job asks again, and a watcher gets the whole answer"""
        text = "Send the money only if the order was broken."
        world.script = lambda _: Reply(text=text, ends_early=len(world.provider.exchanges) == 1)

        async def body() -> object:
            return (await world.run_with(world.built())).output

        await _jobs.start(body)
        shown = ""
        async with _jobs.worker():
            async for event in Runs().watch(_jobs.JOB_ID):
                if event.type in ("turn_start", "text_delta"):
                    shown = shown + event.data["text"] if event.type == "text_delta" else ""
        assert (await Runs().result(_jobs.JOB_ID), shown, len(world.provider.exchanges)) == (text, text, 2)

    async def test_job_goes_on_if_every_stream_ends_early(self, world: World) -> None:
        """If every stream ends before its answer does, a job repeats one request and then makes plain ones"""
        await check_stream_with_a_fault(world, world.built(), "ends_early")
