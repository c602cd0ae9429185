"""Keep an escalation from cancelling the replay of a branch that had finished.

A sub-agent that escalates ends its `ParallelAgent`, which cancels the other branches. A replay takes no time for the
model, so the escalation could come before a finished branch has given its events again.
"""

import asyncio
import logging
from typing import NoReturn

from google.adk.agents import BaseAgent, InvocationContext, ParallelAgent

from flyteplugins.agents.core.adapter import Json

from ._scope import Scope

logger = logging.getLogger("flyteplugins.agents")

# How long to wait for a branch, whose callbacks may in turn be waiting for the one that escalates.
_PATIENCE_SECONDS = 10


async def record_end(invocation: InvocationContext, scope: Scope) -> None:
    """Record that an agent has ended, if it is a branch of a `ParallelAgent`."""
    if invocation.agent and (base := _parallel_branch(invocation)):
        await _mark(scope, note := _note(scope, base, f"{invocation.agent.name}-ended"))
        scope.ended[note].set()


async def record_exit(base: str, scope: Scope) -> None:
    """Record that the journal has the events of the `ParallelAgent` at `base`, so a replay need not wait for them."""
    await _mark(scope, _note(scope, base, "exited"))


async def wait_for_finished_siblings(invocation: InvocationContext, scope: Scope) -> None:
    """Hold back an agent that escalates until the branches that had ended in an earlier attempt have ended again."""
    agent, base = invocation.agent, _parallel_branch(invocation)
    if not (isinstance(agent, BaseAgent) and agent.parent_agent and base):
        return
    if await _is_marked(scope, _note(scope, base, "exited")):
        return
    for sibling in agent.parent_agent.sub_agents:
        if sibling.name != agent.name and await _is_marked(scope, note := _note(scope, base, f"{sibling.name}-ended")):
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await scope.ended[note].wait()
            except TimeoutError:
                message = "Run %r goes on without the rest of its agent %r, which had finished but is slow to replay."
                logger.warning(message, scope.run.id, sibling.name)


def _parallel_branch(invocation: InvocationContext) -> str | None:
    """Return the branch of the `ParallelAgent` that has started this agent, if one has."""
    agent, branch = invocation.agent, invocation.branch or ""
    parent = getattr(agent, "parent_agent", None)
    if agent and isinstance(parent, ParallelAgent) and f".{branch}".endswith(f".{parent.name}.{agent.name}"):
        return branch.removesuffix(f".{agent.name}")
    return None


def _note(scope: Scope, base: str, name: str) -> str:
    return "/".join([*scope.prefix, base, f"after-{scope.rounds[base]}", name])


async def _mark(scope: Scope, note: str) -> None:
    async def read() -> Json:
        return True

    await scope.run.once(note, read)


async def _is_marked(scope: Scope, note: str) -> bool:
    async def missing() -> NoReturn:
        raise LookupError

    try:
        return bool(await scope.run.once(note, missing))
    except LookupError:
        return False
