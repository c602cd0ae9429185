"""Go on when Claude refuses its earlier thinking, as it can after a deploy or with a memory window."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from google.adk.models.llm_request import LlmRequest
from google.genai import types

T = TypeVar("T")

# Claude binds a thinking block to the instructions, tools and messages before it. The error has no code of its own.
_REFUSAL = "bound to a different conversation"


class StaleThinking:
    """Remembers how many of an agent's messages, from the first, have to be sent without their thinking."""

    def __init__(self) -> None:
        self._count = 0

    async def send(self, request: LlmRequest, send: Callable[[LlmRequest], Awaitable[T]]) -> T:
        """Send a request. If the provider refuses its thinking as stale, send it once more without."""
        contents = list(request.contents)  # A model may add to the list as it sends it.
        sent = [*_without_thinking(contents[: self._count]), *contents[self._count :]]
        try:
            return await send(request.model_copy(update={"contents": list(sent)}) if self._count else request)
        except Exception as error:
            if _REFUSAL not in str(error) or (plain := _without_thinking(contents)) == sent:
                raise
        self._count = len(contents)
        return await send(request.model_copy(update={"contents": plain}))


def _without_thinking(contents: list[types.Content]) -> list[types.Content]:
    kept = (c.model_copy(update={"parts": [part for part in c.parts or () if not part.thought]}) for c in contents)
    return [content for content in kept if content.parts]
