"""Go on when a provider refuses parts that it gave earlier, as it can after a late resume or with a memory."""

import dataclasses
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from pydantic_ai import (
    CodeExecutionTool,
    ModelMessage,
    ModelResponse,
    ModelResponsePart,
    NativeToolCallPart,
    NativeToolReturnPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
)
from pydantic_ai.durable_exec import ModelRequestParams

from flyteplugins.agents.core import jsonable

T = TypeVar("T")

# Claude binds a thinking block to the instructions, tools and messages before it. A Code Interpreter call names its
# container, which expires after 20 idle minutes. Neither error has a code of its own.
_REFUSAL = re.compile("bound to a different conversation|container is expired", re.IGNORECASE)


class StaleMessages:
    """Remembers how many of a run's messages, from the first, have to be sent without the provider's own state."""

    def __init__(self) -> None:
        self._count = 0

    async def send(self, send: Callable[[ModelRequestParams], Awaitable[T]], params: ModelRequestParams) -> T:
        """Send a request. If the provider refuses it as stale, send it once more without that state."""
        messages = params.messages
        sent = [*map(_without_provider_state, messages[: self._count]), *messages[self._count :]]
        try:
            return await send(dataclasses.replace(params, messages=sent) if self._count else params)
        except Exception as error:
            if not _REFUSAL.search(str(error)) or (plain := list(map(_without_provider_state, messages))) == sent:
                raise
        self._count = len(messages)
        return await send(dataclasses.replace(params, messages=plain))


def _without_provider_state(message: ModelMessage) -> ModelMessage:
    if not isinstance(message, ModelResponse):
        return message
    # Without the response's id, `openai_previous_response_id="auto"` sends the history itself.
    return dataclasses.replace(message, parts=list(_plain_parts(message)), provider_response_id=None)


def _plain_parts(response: ModelResponse) -> Iterator[ModelResponsePart]:
    """Drop the reasoning, the ids that tie other parts to it, and whatever names a container."""
    for part in response.parts:
        if isinstance(part, NativeToolCallPart) and part.tool_name == CodeExecutionTool.kind:
            code = part.args_as_dict().get("code") or part.args_as_json_str()
            yield TextPart(f"I ran this code in an earlier container:\n{code}")
        elif isinstance(part, NativeToolReturnPart) and part.tool_name == CodeExecutionTool.kind:
            yield TextPart(f"Output:\n{json.dumps(jsonable(part.content), ensure_ascii=False)}")
        elif isinstance(part, TextPart):
            yield TextPart(part.content)
        elif isinstance(part, ToolCallPart):
            yield dataclasses.replace(part, id=None)
        elif not isinstance(part, ThinkingPart):
            yield part
