"""Run a state transform as an ADK agent."""

import re
from collections.abc import AsyncGenerator

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.events import Event, EventActions
from pydantic import InstanceOf

from flyteplugins.agents.core import ConfigError, STransform
from flyteplugins.agents.core.adapter import apply_transform

# ADK cannot delete a state key, so a removed key is set to None. This key lists them, to tell them from a real None.
_REMOVED = "_flyte_removed"


def transform_agent(transform: STransform, name: str | None = None) -> BaseAgent:
    """Make an agent that applies a transform to the session's state, for a `SequentialAgent` or a loop.

    Args:
        transform: A transform or a pipeline, made with `S` or `step`.
        name: The agent's name. By default, the transform's.

    Raises:
        ConfigError: `transform` is not an `STransform`.

    Example:
        ```python
        SequentialAgent(name="desk", sub_agents=[writer, transform_agent(S.pick("draft")), reviewer])
        ```
    """
    if not isinstance(transform, STransform):
        raise ConfigError(f"transform_agent takes a transform made with `S` or `step`, not {transform!r}.")
    return _TransformAgent(name=name or re.sub(r"\W", "_", transform.__name__), transform=transform)


class _TransformAgent(BaseAgent):
    transform: InstanceOf[STransform]

    async def _run_async_impl(self, ctx: InvocationContext) -> AsyncGenerator[Event, None]:
        stored = ctx.session.state
        removed = {key for key in stored.get(_REMOVED) or () if stored.get(key) is None}
        before = {key: value for key, value in stored.items() if key not in removed and key != _REMOVED}
        after = await apply_transform(self.transform, before, _message(ctx))
        delta = {key: value for key, value in after.items() if key not in before or before[key] is not value}
        delta |= dict.fromkeys(sorted(before.keys() - after.keys()))
        if (gone := sorted((removed | before.keys()) - after.keys())) != stored.get(_REMOVED, []):
            delta[_REMOVED] = gone
        actions = EventActions(state_delta=delta)
        yield Event(invocation_id=ctx.invocation_id, author=self.name, branch=ctx.branch, actions=actions)


def _message(ctx: InvocationContext) -> str | None:
    for event in reversed(ctx.session.events):
        parts = event.content.parts if event.author == "user" and event.content else None
        if texts := [part.text for part in parts or () if part.text]:
            return "\n".join(texts)
    return None
