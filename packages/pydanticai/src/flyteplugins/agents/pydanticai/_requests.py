"""Let a tool cancel its run, submit the output or ask for compaction, which the SDK forbids within a step.

The requests are recorded, and made once the step has ended, in a replay too.
"""

import copy
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed

from flyteplugins.agents.core.adapter import Decision, DecisionPoint

from ._calls import Body
from ._signals import ending_of, give

_SIGNALS = (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred)
_requests: ContextVar[list[list[Any]]] = ContextVar("flyteplugins.agents.pydanticai.requests")


class _ToolContext(RunContext[Any]):
    def cancel(self) -> None:
        _requests.get().append(["cancel", {}])

    async def submit_output(self, tool_name: str, args: dict[str, Any]) -> None:
        _requests.get().append(["submit_output", {"tool_name": tool_name, "args": args}])

    def request_compaction(self, **keywords: Any) -> None:
        if keywords.get("capability") is not None:  # A capability cannot be stored, so the SDK's refusal applies.
            super().request_compaction(**keywords)
        _requests.get().append(["request_compaction", keywords])


async def with_requests(
    ctx: RunContext[Any], point: DecisionPoint, body: Body, record: Callable[[Body], Awaitable[object]]
) -> object:
    """Have `record` run or replay a tool's `body`, and then do what the tool asked of its context."""
    made: list[list[Any]] = []

    async def noting(inner: RunContext[Any]) -> object:
        inner = copy.copy(inner)
        inner.__class__ = _ToolContext
        token = _requests.set(made)
        try:
            ending = await ending_of(body(inner), _SIGNALS)
        finally:
            _requests.reset(token)
        if made:
            await point.settle(Decision.giving("steer the run", made))
        return give(ending)

    ending = await ending_of(record(noting), _SIGNALS)
    for method, keywords in made or (point.recorded.result() if point.recorded else ()):
        if inspect.isawaitable(done := getattr(ctx, method)(**keywords)):
            await done
    return give(ending)
