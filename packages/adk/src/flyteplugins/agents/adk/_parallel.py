"""Make what a `ParallelAgent` leaves in the session independent of the order in which its branches finish."""

import asyncio
import itertools
from collections.abc import Callable

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.events import Event

from flyteplugins.agents.core.adapter import Json

from . import _codec
from ._scope import Scope


async def order_events(agent: BaseAgent, invocation: InvocationContext, scope: Scope, earlier: set[str]) -> None:
    """Sort the events of `agent` in the order of its sub-agents. The `earlier` events stay where they are."""
    if (task := asyncio.current_task()) and task.cancelling():  # ADK calls back for a cancelled agent too.
        return
    base = f"{invocation.branch}.{agent.name}" if invocation.branch else agent.name
    branches = [f"{base}.{sub_agent.name}." for sub_agent in agent.sub_agents]

    def rank(event: Event) -> int:
        return next((i for i, branch in enumerate(branches) if f"{event.branch}.".startswith(branch)), -1)

    events = invocation.session.events
    own = sorted((event for event in events if event.id not in earlier and rank(event) >= 0), key=rank)
    _resolve_state_conflicts(own, rank, invocation, scope)
    names = {sub_agent.name for sub_agent in agent.sub_agents}
    scope.rounds[base] += 1
    if exits := [event for event in own if event.actions.escalate and event.author in names]:
        calls = [result.id or "" for result in exits[0].get_function_responses()]  # A redone turn has new ids.
        own = await _record_events(own, "/".join([*scope.prefix, base, str(scope.rounds[base]), *calls]), scope)
        for event in own:
            invocation.session.state.update(event.actions.state_delta)
    events[:] = [*(event for event in events if event.id in earlier or rank(event) < 0), *own]


def _resolve_state_conflicts(
    own: list[Event], rank: Callable[[Event], int], invocation: InvocationContext, scope: Scope
) -> None:
    """Of the branches that wrote one key, the tool that wrote last wins, as it may have built on the others' values.

    Where no tool's write is the final one, as with an `output_key`, the last sub-agent wins.
    """
    for key in {key for event in own for key in event.actions.state_delta}:
        writers = [event for event in own if key in event.actions.state_delta]
        finals = [list(group)[-1].actions.state_delta[key] for _, group in itertools.groupby(writers, rank)]
        if len(finals) > 1:
            latest = scope.writes.latest.get(key)
            winner = latest[1] if latest and latest[1] in finals else finals[-1]
            invocation.session.state[key] = writers[-1].actions.state_delta[key] = winner


async def _record_events(own: list[Event], name: str, scope: Scope) -> list[Event]:
    """Record the events. An escalating branch cancels the others at a point that a replay cannot reproduce."""

    async def read() -> Json:
        return [_codec.dump(event) for event in own]

    return [_codec.load(Event, event) for event in await scope.run.once(name, read)]
