"""Record model calls as steps."""

import contextlib
from collections.abc import AsyncGenerator, Callable

from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from pydantic import InstanceOf

from flyteplugins.agents.core.adapter import Answer, Relay, unrecordable

from . import _codec
from ._checked_streams import was_cut_off, with_checked_stream
from ._scope import AgentTurns, NoAnswerError
from ._sendable import sendable
from ._stale import StaleThinking


class RecordedModel(BaseLlm):
    """Wraps a model only at the moment of a call, so that ADK's checks of the model's class still see the user's.

    `before` sees each request, after the user's callbacks. `may_stream` allows a stream that ADK did not ask for.
    `stand_in` gives a replayed request the named tools, which are gone, so that their finished calls replay.
    """

    inner: BaseLlm
    agent_turns: InstanceOf[AgentTurns]
    before: Callable[[LlmRequest], None] = lambda _: None
    stand_in: Callable[[LlmRequest, list[str]], None] = lambda *_: None
    may_stream: bool = False
    stale: InstanceOf[StaleThinking]

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """Yield partial responses as they arrive. ADK starts tools on a complete one, so that is recorded first."""
        self.before(llm_request)
        if not stream:
            responses = await self._turn(llm_request, None)
        else:
            async with Relay[LlmResponse, list[LlmResponse]](lambda emit: self._turn(llm_request, emit)) as partials:
                async for partial in partials:
                    yield partial
                responses = await partials.result()
        for response in responses:
            yield response

    async def _turn(self, request: LlmRequest, on_partial: Callable[[LlmResponse], None] | None) -> list[LlmResponse]:
        agent_turns, prompt = self.agent_turns, _codec.to_prompt(self.model, request)
        if agent_turns.in_model_call and agent_turns.scope.run.options.durable:
            raise unrecordable(
                "An agent that runs twice at once on one branch", "Give each run an agent with a name of its own."
            )

        async def send(sent: LlmRequest) -> list[LlmResponse]:
            if on_partial or not (self.may_stream and agent_turns.scope.run.streaming):
                return await self._ask(sent, on_partial, self.inner)
            checked = with_checked_stream(self.inner)
            return await agent_turns.branch.stream_or(
                lambda: self._ask_streamed(sent, checked or self.inner),
                lambda: self._ask(sent, None, self.inner),
                checked=checked is not None,
            )

        async def ask() -> Answer:
            try:
                return _codec.to_answer(await self.stale.send(request, send))
            except Exception as error:
                agent_turns.failed_turn = prompt
                agent_turns.scope.shared.model_errors.append(error)
                raise

        agent_turns.in_model_call, agent_turns.failed_turn, agent_turns.model = True, None, prompt.model
        order = agent_turns.branch.next_tools or ()
        try:
            answer = await agent_turns.branch.turn(prompt, ask)
        finally:
            agent_turns.in_model_call = False
        agent_turns.count += 1
        # ADK looks a turn's calls up in its request, which must have the tools that it had when it was recorded.
        gone, unknown = agent_turns.branch.tool_changes(request.tools_dict)
        for name in unknown:
            if name in prompt.tools:
                del request.tools_dict[name]
        self.stand_in(request, [name for name in gone if name not in prompt.tools])
        if gone:  # ADK lists the tools in this order when the model calls an unknown one.
            request.tools_dict.update(
                {name: request.tools_dict.pop(name) for name in order if name in request.tools_dict}
            )
        return _codec.from_answer(answer)

    async def _ask_streamed(self, request: LlmRequest, model: BaseLlm) -> list[LlmResponse]:
        """Stream a request that ADK did not ask to stream, and return what a plain request would have."""
        partials: list[LlmResponse] = []
        whole = await self._ask(request, partials.append, model)
        if not (partials or any(map(_says_anything, whole))):  # What ADK makes of a reply that was no stream.
            raise NotImplementedError("The stream was empty.")
        return [_codec.joined(whole)] if partials else whole

    async def _ask(
        self, request: LlmRequest, on_partial: Callable[[LlmResponse], None] | None, model: BaseLlm
    ) -> list[LlmResponse]:
        whole, is_silent, request = [], True, sendable(request, self.inner)
        async with contextlib.aclosing(model.generate_content_async(request, bool(on_partial))) as responses:
            async for response in responses:
                is_silent = False
                if not response.partial:
                    whole.append(response)
                elif on_partial:
                    if text := _codec.text(response.content):
                        self.agent_turns.branch.text(text)
                    on_partial(response)
        if is_silent:  # A model of the user's own may do nothing when it is asked to stream.
            raise NoAnswerError(f"{self.model} gave no answer. Try again.") from NotImplementedError()
        if not whole or (on_partial and was_cut_off(model, whole[-1])):
            raise NoAnswerError(f"The stream from {self.model} ended before its answer was complete. Try again.")
        return whole


async def record_fallback(agent_turns: AgentTurns, response: LlmResponse) -> None:
    """Record an `on_model_error` callback's answer as the failed turn, or the next turn would take its place."""
    if (prompt := agent_turns.failed_turn) is None or response.partial:
        return

    async def ask() -> Answer:
        return _codec.to_answer([response], paid=False)

    agent_turns.failed_turn = None
    await agent_turns.branch.turn(prompt, ask)
    agent_turns.count += 1


def _says_anything(response: LlmResponse) -> bool:
    return bool((response.content and response.content.parts) or response.usage_metadata or response.error_code)
