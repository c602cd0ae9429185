"""Model calls as steps."""

import contextlib
from collections.abc import AsyncGenerator, Callable

from google.adk.models import BaseLlm, Gemini
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from pydantic import InstanceOf

from flyteplugins.agents.core.adapter import Answer, Relay, unrecordable

from . import _codec
from ._scope import Lane, NoAnswerError


class RecordedModel(BaseLlm):
    """Stands in for a model at the moment of a call only, so ADK's checks of a model's class still see the user's.

    `before` sees each request, after the user's callbacks. `may_stream` allows a stream that ADK did not ask for.
    """

    inner: BaseLlm
    lane: InstanceOf[Lane]
    before: Callable[[LlmRequest], None]
    may_stream: bool

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        """Partial responses as they arrive. ADK starts tools on a whole one, so those wait for the record."""
        self.before(llm_request)
        if not stream:
            wanted = self.may_stream and self.lane.scope.run.streaming
            responses = await self._turn(llm_request, (lambda _: None) if wanted else None)
        else:
            async with Relay[LlmResponse, list[LlmResponse]](lambda emit: self._turn(llm_request, emit)) as partials:
                async for partial in partials:
                    yield partial
                responses = await partials.result()
        for response in responses:
            yield response

    async def _turn(self, request: LlmRequest, on_partial: Callable[[LlmResponse], None] | None) -> list[LlmResponse]:
        lane, prompt = self.lane, _codec.to_prompt(self.model, request)
        if lane.asking and lane.scope.run.options.durable:
            raise unrecordable(
                "An agent that runs twice at once on one branch", "Give each run an agent with a name of its own."
            )

        async def ask() -> Answer:
            try:
                return _codec.to_answer(await self._ask(request, on_partial))
            except Exception:
                lane.failed_turn = prompt
                raise

        lane.asking, lane.failed_turn, lane.model = True, None, prompt.model
        try:
            answer = await lane.branch.turn(prompt, ask)
        finally:
            lane.asking = False
        lane.turns += 1
        return _codec.from_answer(answer)

    async def _ask(self, request: LlmRequest, on_partial: Callable[[LlmResponse], None] | None) -> list[LlmResponse]:
        whole, shown = [], False
        async with contextlib.aclosing(self.inner.generate_content_async(request, bool(on_partial))) as responses:
            async for response in responses:
                if not response.partial:
                    whole.append(response)
                elif on_partial:
                    if text := _codec.text(response.content):
                        self.lane.branch.text(text)
                        shown = True
                    on_partial(response)
        if not whole or (on_partial and self._was_cut(whole[-1])):
            raise NoAnswerError(f"The stream from {self.model} ended before its answer was complete. Try again.")
        if on_partial and not shown and (text := "".join(_codec.text(response.content) for response in whole)):
            self.lane.branch.text(text)
        return whole

    def _was_cut(self, last: LlmResponse) -> bool:
        """ADK sums up whatever Gemini has streamed, even if the end never came."""
        is_gemini = isinstance(self.inner, Gemini) and not self.inner.use_interactions_api
        return is_gemini and not (last.finish_reason or last.error_code)


async def record_fallback(lane: Lane, response: LlmResponse) -> None:
    """Record an `on_model_error` callback's answer as the failed turn, or the next turn would take its place."""
    if (prompt := lane.failed_turn) is None or response.partial:
        return

    async def ask() -> Answer:
        return _codec.to_answer([response], paid=False)

    lane.failed_turn = None
    await lane.branch.turn(prompt, ask)
    lane.turns += 1
