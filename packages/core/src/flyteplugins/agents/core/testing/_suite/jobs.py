"""A job streams its model requests for those who watch it, and that changes nothing else."""

import dataclasses

from ... import RunResult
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
        assert [exchange.status for exchange in world.provider.exchanges] == [400, 200] * 2
        assert {name: result.output for name, result in zip(models, rest, strict=True)} == dict.fromkeys(
            models, "Hello."
        )
