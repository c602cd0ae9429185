"""Checks for the adapters' own tests: a run goes on when its provider refuses state that it gave earlier."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from .._provider import Conversation, Failure, Reply, _responses
from .._provider._types import Json
from .._provider._wire import Answer
from .._world import World, calling

_BOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


async def check_bound_thinking(world: World, **keywords: Any) -> None:
    """Run an agent on Anthropic Messages, where each thinking block is valid only after the request that made it."""
    script = calling("lookup", "reserve")

    def answer(conversation: Conversation) -> Reply | Failure:
        body = world.provider.exchanges[-1].body
        asked = [_prefix(one.body, len(one.body["messages"])) for one in world.provider.answered]
        if any(_prefix(body, place) not in asked for place in _thinking(body)):
            return Failure(400, _BOUND)
        return script(conversation) if conversation.prompts[-1].startswith("Refund") else Reply(text="Noted.")

    world.script = answer
    await world.crash(2, world.run(instructions="Be kind.", run_id="deploy", **keywords))
    await world.run(instructions="Be brief.", run_id="deploy", **keywords)
    assert (world.ran, _refusals(world)) == (["lookup", "reserve"], 1)
    assert _thinking(world.provider.exchanges[-1].body) == [3], "Thinking from after the change must be kept."

    for prompt in "abc":
        await world.run(prompt, memory_key="ann", memory_window=1, run_id=prompt, **keywords)
    assert (world.last.prompts, world.last.answers, _refusals(world)) == (["b", "c"], ["Noted."], 2)


async def check_expired_container(world: World, **keywords: Any) -> None:
    """Run an agent on the Responses API, where every answer has used a container that expires between attempts."""
    script, expired = calling("lookup", "reserve"), set[str]()

    def answer(conversation: Conversation) -> Reply | Failure:
        if any(container in json.dumps(world.provider.exchanges[-1].body) for container in expired):
            return Failure(400, "Container is expired.")
        return script(conversation)

    world.script = answer
    with _using_containers() as containers:
        await world.crash(2, world.run(memory_key="ann", run_id="late", **keywords))
        expired.update(containers)
        await world.run(memory_key="ann", run_id="late", **keywords)
        assert (world.ran, _refusals(world)) == (["lookup", "reserve"], 1)
        assert containers[1] in json.dumps(world.provider.exchanges[-1].body), "A live container must be kept."

        expired.update(containers)
        await world.run("Thanks.", memory_key="ann", run_id="next", **keywords)
    assert (len(world.last.results), _refusals(world), world.provider.refused) == (2, 2, [])
    assert all(text in " ".join(world.last.answers) for text in ("print(6 * 7)", "forty-two"))


@contextmanager
def _using_containers() -> Iterator[list[str]]:
    """End each of the provider's answers with a Code Interpreter call. Yields the ids of their containers."""
    containers: list[str] = []
    usual = _responses._output

    def output(answer: Answer, body: Json) -> list[Json]:
        if (container := f"cntr_{answer.nonce}") not in containers:
            containers.append(container)
        call = {"type": "code_interpreter_call", "id": f"ci_{answer.nonce}", "status": "completed"}
        ran = {"container_id": container, "code": "print(6 * 7)", "outputs": [{"type": "logs", "logs": "forty-two"}]}
        reasoning, *items = usual(answer, body)
        return [reasoning, *items, call | ran]

    with mock.patch.object(_responses, "_output", output):
        yield containers


def _refusals(world: World) -> int:
    return sum(exchange.status == 400 for exchange in world.provider.exchanges)


def _thinking(body: Json) -> list[int]:
    """The positions of the messages that have a thinking block."""
    return [place for place, message in enumerate(body["messages"]) if '"signature"' in json.dumps(message)]


def _prefix(body: Json, length: int) -> object:
    return body.get("system"), body.get("tools"), body["messages"][:length]
