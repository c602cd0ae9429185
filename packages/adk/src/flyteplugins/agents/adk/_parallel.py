"""Make what a `ParallelAgent` leaves in the session the same in a replay, whose branches finish in another order."""

import itertools
from collections import deque
from collections.abc import Callable

from google.adk.agents import BaseAgent, InvocationContext
from google.adk.events import Event

from flyteplugins.agents.core.adapter import Json

from . import _codec
from ._escalation import BranchProgress
from ._scope import Scope, is_cancelling


def follow_branches(agent: BaseAgent, invocation: InvocationContext, scope: Scope) -> None:
    """Start to count the events of a `ParallelAgent`."""
    base = _base(agent, invocation)
    name = "/".join(scope.unique_names(f"{base}.progress"))
    branches = [f"{base}.{sub_agent.name}" for sub_agent in agent.sub_agents]
    scope.shared.parallels[invocation.invocation_id, base] = BranchProgress(scope.run, name, branches)


async def count_event(event: Event, invocation: InvocationContext, scope: Scope) -> None:
    """Count an event for each `ParallelAgent` that it comes from."""
    if scope.shared.session and not event.partial and scope.shared.session.should_store(event):
        for (invocation_id, _), progress in list(scope.shared.parallels.items()):
            if invocation_id == invocation.invocation_id:
                await progress.add(event)


async def before_escalation(invocation: InvocationContext, scope: Scope) -> None:
    """If this agent's escalation ends a `ParallelAgent`, let the other branches be replayed first."""
    if progress := _progress_of_parent(invocation, scope):
        await progress.wait_for_others(invocation.branch or "")


async def after_agent(invocation: InvocationContext, scope: Scope) -> None:
    """If this agent is a branch of a `ParallelAgent`, let no escalation wait for it any longer."""
    if progress := _progress_of_parent(invocation, scope):
        await progress.stop_waiting_for(invocation.branch or "")


def _progress_of_parent(invocation: InvocationContext, scope: Scope) -> BranchProgress | None:
    base, _, name = (invocation.branch or "").rpartition(".")
    is_branch = invocation.agent and invocation.agent.name == name
    return scope.shared.parallels.get((invocation.invocation_id, base)) if is_branch else None


async def order_events(agent: BaseAgent, invocation: InvocationContext, scope: Scope, earlier: set[str]) -> None:
    """Sort the events of `agent`. The `earlier` events stay where they are.

    Under the user's runner they keep the order in which they first came. `run_agent` uses that of the sub-agents.
    """
    if scope.shared.is_aborted() or is_cancelling():  # ADK calls back for an interrupted agent too.
        return
    base = _base(agent, invocation)
    branches = [f"{base}.{sub_agent.name}." for sub_agent in agent.sub_agents]

    def rank(event: Event) -> int:
        return next((i for i, branch in enumerate(branches) if f"{event.branch}.".startswith(branch)), -1)

    events = invocation.session.events
    own = sorted((event for event in events if event.id not in earlier and rank(event) >= 0), key=rank)
    scope.rounds[base] += 1
    if scope.shared.is_users_runner:
        own = await _as_first_stored(
            own, rank, events, "/".join([*scope.prefix, base, f"order-{scope.rounds[base]}"]), scope
        )
    _resolve_state_conflicts(own, rank, invocation, scope)
    names = {sub_agent.name for sub_agent in agent.sub_agents}
    if exits := [event for event in own if event.actions.escalate and event.author in names]:
        calls = [result.id or "" for result in exits[0].get_function_responses()]  # A redone turn has new ids.
        own = await _record_events(own, "/".join([*scope.prefix, base, str(scope.rounds[base]), *calls]), scope)
        # An outer `ParallelAgent` counts these events too, so a replay within one must still wait for them.
        if not any(base.startswith(f"{outer}.") for _, outer in scope.shared.parallels):
            await scope.shared.parallels[invocation.invocation_id, base].record_exit()
        for event in own:
            invocation.session.state.update(event.actions.state_delta)
    events[:] = [*(event for event in events if event.id in earlier or rank(event) < 0), *own]


def _base(agent: BaseAgent, invocation: InvocationContext) -> str:
    return f"{invocation.branch}.{agent.name}" if invocation.branch else agent.name


async def _as_first_stored(
    own: list[Event], rank: Callable[[Event], int], events: list[Event], name: str, scope: Scope
) -> list[Event]:
    """Interleave the branches' events as they were when the agent first ended."""

    async def read() -> Json:
        stored = scope.shared.session.stored.events if scope.shared.session else []
        places = {event.id: place for place, event in reversed(list(enumerate([*stored, *events])))}
        return [rank(event) for event in sorted(own, key=lambda event: places[event.id])]

    order = await scope.run.once(name, read)
    branches = {number: deque(group) for number, group in itertools.groupby(own, rank)}
    merged = [branches[number].popleft() for number in order if branches.get(number)]
    return [*merged, *itertools.chain(*branches.values())]


def _resolve_state_conflicts(
    own: list[Event], rank: Callable[[Event], int], invocation: InvocationContext, scope: Scope
) -> None:
    """Of the branches that wrote one key, the tool that wrote last wins, as it may have built on the others' values.

    Where no tool's write is the final one, as with an `output_key`, the last event wins.
    """
    for key in {key for event in own for key in event.actions.state_delta}:
        writers = [event for event in own if key in event.actions.state_delta]
        finals = [list(group)[-1].actions.state_delta[key] for _, group in itertools.groupby(writers, rank)]
        if len(finals) > 1:
            latest = scope.writes.latest.get(key)
            winner = latest[1] if latest and latest[1] in finals else finals[-1]
            invocation.session.state[key] = writers[-1].actions.state_delta[key] = winner
            if (session := scope.shared.session) and session.session is invocation.session:
                session.save_again(key)


async def _record_events(own: list[Event], name: str, scope: Scope) -> list[Event]:
    """Record the events. An escalating branch cancels the others at a point that a replay cannot reproduce."""

    async def read() -> Json:
        return [_codec.dump(event) for event in own]

    return [_codec.load(Event, event) for event in await scope.run.once(name, read)]
