"""Record model calls as steps."""

import asyncio
import collections
from collections.abc import Callable

from flyteplugins.agents.core.adapter import Answer, Json, Memory, Prompt, Run

from . import _cli, _codec, _memory
from ._calls import Step
from ._gateway import Exchange, ProviderError
from ._history import History, digest


class Conversation:
    """The requests of one agent: the main one, or one call of a sub-agent.

    `failure` is the error of its latest turn, if that got no answer. `side_failures` are those of its other requests.
    """

    def __init__(self, run: Run, instructions: object, settings: object, on_step: Callable[[Step], None]) -> None:
        self.run = run
        self.failure: ProviderError | None = None
        self.side_failures: dict[str, ProviderError] = {}
        self.steps: list[Step] = []
        self._instructions = instructions
        self._settings = settings
        self._on_step = on_step
        self._history = History()
        self._restored: dict[str, Json] = {}
        self._turns = 0
        self._latest: Json = None
        self._delivered = True
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    def exchange(self) -> Memory:
        return Memory(_memory.messages_to_keep(self._history.sent, self._latest))

    def _with_memory(self, request: Json) -> Json:
        """Prepend the stored conversation. We avoid the CLI's own sessions, which every attempt would write to."""
        memory = self.run.memory
        return {**request, "messages": [*memory.messages, *request["messages"]]} if memory else request

    async def answer(self, exchange: Exchange) -> None:
        purpose = exchange.headers.get(_cli.PURPOSE_HEADER, "main")
        try:
            if purpose in _cli.TURN_PURPOSES:
                async with self._locks[""]:
                    await self._turn(exchange)
            else:
                await self._side_request(exchange, purpose)
        except ProviderError as error:
            exchange.fail(error)

    async def _turn(self, exchange: Exchange) -> None:
        # A CLI that gave up waiting asks again, for an answer that has been recorded in the meantime.
        if self._delivered:
            self._latest = await self._next_message(exchange)
        await exchange.finish(self._latest)
        self._delivered = not exchange.abandoned

    async def _next_message(self, exchange: Exchange) -> Json:
        body, branch = exchange.body, self.run.branch()
        results = _codec.latest_results(body["messages"])
        for step in self.steps:
            if recorded := await step.ensure_recorded(results.get(step.call.id)):
                self._restored[step.call.id] = recorded
        self.steps = []
        prompt = _codec.to_prompt(body, self._instructions, self._settings)

        async def ask() -> Answer:
            request = self._history.pin(body, prompt, self._restored)
            message = await exchange.forward(self._with_memory(request), branch.text)
            return _codec.to_answer(message, self._history.change(request, prompt))

        try:
            answer = await branch.turn(prompt, ask)
        except ProviderError as error:
            self.failure = error
            raise
        self._history.advance(body, answer.payload["sent"])
        self.failure, self._turns = None, self._turns + 1
        self.side_failures.clear()
        self.steps = [Step(branch, call) for call in answer.calls]
        for step in self.steps:
            self._on_step(step)
        return answer.payload["message"]

    async def _side_request(self, exchange: Exchange, purpose: str) -> None:
        """Record a compaction summary, or a built-in tool's own model request. A retry may not make it again.

        It is therefore recorded on a separate branch, named after the turn in which it happened. Nothing links a tool's
        request to its call, so a digest of the request distinguishes those of one turn.
        """
        body = exchange.body
        if purpose == _cli.COMPACTION:
            await asyncio.gather(*(step.wait_until_recorded() for step in self.steps))
            restored = self._restored | {step.call.id: step.restored for step in self.steps if step.restored}
            prompt = _codec.to_prompt(body, self._instructions, self._settings)
            body = self._with_memory(self._history.pin(body, prompt, restored))
        subject = self._latest if purpose == _cli.COMPACTION else body["messages"]
        name = f"{purpose}-{self._turns}-{digest(subject)[:8]}"

        async def ask() -> Answer:
            # Its text is for the CLI, and is not part of the agent's answer.
            message = await exchange.forward(body, lambda _: None)
            return Answer(payload=message, tokens=_codec.to_answer(message).tokens)

        async with self._locks[name]:
            try:
                answer = await self.run.branch(name).turn(Prompt(model=body["model"]), ask)
            except ProviderError as error:
                self.side_failures[name] = error
                raise
            self.side_failures.pop(name, None)
        await exchange.finish(answer.payload)
