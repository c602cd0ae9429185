"""Any adapter's agent in the shape that Flyte's chat app serves."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from .._codec import dumps, jsonable
from .._errors import ConfigError
from .._tools.function import Function
from .._tools.tool import Tool
from .agent import Blocking
from .tools import described

if TYPE_CHECKING:
    from flyte.ai.agents import AgentResult


class ChatAgent:
    """An adapter's agent as Flyte's `AgentProtocol`.

    Args:
        run_agent: The adapter's `run_agent`.
        keywords: What to call it with, for each message.
    """

    def __init__(self, run_agent: Callable[..., Awaitable[Any]], /, **keywords: Any) -> None:
        if "run_id" in keywords:
            raise ConfigError("run_id= names one run, and a chat has one for each message. Pass it to `run`.")
        self._run_agent = run_agent
        self._keywords = keywords

    @property
    def run(self) -> "Blocking[..., AgentResult]":
        """`run(message, memory=None, **keywords)`, or `await run.aio(...)`."""
        return Blocking(self._run)

    async def _run(self, message: str, memory: Any = None, **keywords: Any) -> "AgentResult":
        """`memory` is the page's messages so far. They go before `message` as text, unless there is a `memory_key`."""
        from flyte.ai.agents import AgentResult

        if not isinstance(memory, list | None):
            raise ConfigError("An adapter's agent takes a list of messages. To keep a conversation, pass memory_key=.")
        keywords = self._keywords | keywords
        if memory and keywords.get("memory_key") is None:
            message = f"The conversation so far, as JSON:\n{dumps(memory)}\n\nThe user's new message:\n{message}"
        output = await self._run_agent(message, **keywords)
        return AgentResult(summary=output if isinstance(output, str) else dumps(jsonable(output)))

    def tool_descriptions(self) -> list[dict[str, str]]:
        """Each tool's `name`, `signature` and `description`, for those in `tools=` and in a prebuilt agent's list."""
        own = getattr(self._keywords.get("agent"), "tools", ())
        return list(map(_described, [*(own if isinstance(own, list) else ()), *self._keywords.get("tools", ())]))


def _described(item: Any) -> dict[str, str]:
    if callable(item) and not hasattr(item, "description"):
        return described(Function.of(Tool(item)))
    name = getattr(item, "name", type(item).__name__)
    return {"name": name, "signature": f"{name}(...)", "description": getattr(item, "description", None) or ""}
