"""The SDK's own pauses: a result with `interruptions`, and the `RunState` from which a later run goes on.

A state refers to agents and tools, which are the user's outside a run and our copies within it. It crosses that border
as JSON, which is the SDK's own way to bind a state to other objects.
"""

import contextlib
import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from agents import Agent, RunState, ToolApprovalItem

from flyteplugins.agents.core import ConfigError, NotFoundError, Runs, fingerprint
from flyteplugins.agents.core.adapter import Branch, Call, Json, Run, RunOptions, Verdict, approve

from . import _codec, _sdk

logger = logging.getLogger("flyteplugins.agents")

BY_STATE = "RunState"
_RESUMED_BY = "_flyte_resumed_by"

# Gives our copy of one of the user's agents, or the other way round.
Counterpart: TypeAlias = Callable[[Agent[Any]], Agent[Any]]


@dataclass(frozen=True)
class Paused:
    """What a sub-agent's tool gives when the sub-agent has paused. `saved` is the JSON of its state."""

    saved: Json


def save(state: RunState[Any]) -> Json:
    """Return a state's JSON, without the user's context."""
    saved = state.to_json(context_serializer=lambda _: {})
    _drop_contexts(saved)
    return saved


def _drop_contexts(saved: Json) -> None:
    saved["context"] = {**saved["context"], "context": {}, "context_meta": None}
    for call in (saved["last_processed_response"] or {}).get("functions", ()):
        if nested := call.get("agent_run_state"):
            _drop_contexts(nested)


async def load(saved: Json, agent: Agent[Any], context: object) -> RunState[Any]:
    return await RunState.from_json(agent, saved, context_deserializer=lambda _: context)


async def rebind(state: RunState[Any], agent: Agent[Any], counterpart: Counterpart) -> RunState[Any]:
    """Return a copy of a state that refers to `agent`, and to the agents and tools that it leads to."""
    root = agent
    if met := _sdk.unlisted_agents(state):  # A handoff that was built by hand does not say where it leads.
        _sdk.set_first_agent(state := copy.copy(state), Agent("", handoffs=[*met]))
        root = Agent("", handoffs=[agent, *map(counterpart, met[1:])])
    copied = await load(save(state), root, _sdk.state_context(state))
    _sdk.set_first_agent(copied, agent)
    _sdk.take_unserialized(copied, state)
    return copied


def identify(state: RunState[Any]) -> Json:
    """Describe the point at which a run has paused. The decisions are left out, so that a retry cannot change them."""
    saved, open_calls = save(state), state.get_interruptions()
    responses = saved["model_responses"]
    answers = [[one["response_id"], *map(vars, _codec.find_calls(one["output"]))] for one in responses]
    return {
        "resumes": fingerprint({"input": saved["original_input"], "answers": answers}),
        "interruptions": [_call_of(item).id for item in open_calls],
        "decided": any(_sdk.decision_on(state, item)[0] is not None for item in open_calls),
        "input": saved["pending_input"],
    }


async def with_own_id(options: RunOptions, identity: Json) -> RunOptions:
    """If the caller has reused the `run_id` of the run that paused, derive another id for the one that goes on."""
    if options.run_id is None:
        return options
    try:
        async with contextlib.aclosing(Runs().watch(options.run_id)) as events:
            start = await anext(events)
    except NotFoundError:
        return options
    if start.data["input"] == identity:
        return options
    return replace(options, run_id=f"{options.run_id}-{fingerprint(identity)[:8]}")


def claim(state: RunState[Any], run: Run) -> None:
    """Let only one run go on from a state object. The SDK would advance it, and so never repeat its calls."""
    if run.forked:
        return
    if (earlier := vars(state).get(_RESUMED_BY)) and earlier != run.id:
        raise ConfigError(
            f"Run {earlier!r} has already gone on from this RunState, and another run would repeat its calls. "
            "Pass the same run_id= each time to resume that run, or go on from its result's to_state()."
        )
    vars(state)[_RESUMED_BY] = run.id


async def resume(
    given: RunState[Any], agent: Agent[Any], counterpart: Counterpart, branch: Branch, *, pauses: bool
) -> RunState[Any]:
    """Return the state for `agent` to go on from, once its decisions are recorded. An earlier attempt's stand.

    Unless the run `pauses` in the SDK's way, the interruptions that are still open go to the approval gate.
    """
    responses, interruptions = save(given)["model_responses"], given.get_interruptions()
    calls = {call.id: call for response in responses[-1:] for call in _codec.find_calls(response["output"])}
    for item in interruptions:  # These include a sub-agent's.
        calls.setdefault(_call_of(item).id, _call_of(item))
    branch.adopt(calls.values() if interruptions else ())
    # The decisions are read from `given`, since JSON leaves out some kinds of approval.
    verdicts = [await _decide(given, item, calls[_call_of(item).id], branch, pauses=pauses) for item in interruptions]
    for item, verdict in zip(interruptions, verdicts, strict=True):
        if verdict and _sdk.decision_on(given, item)[0] not in (None, verdict.approved):
            first = "approved" if verdict.approved else "rejected"
            logger.warning(
                "An earlier attempt %s the call of `%s`. That stands against the RunState.", first, item.name
            )
    state = await rebind(given, agent, counterpart)
    for item, verdict in zip(state.get_interruptions(), verdicts, strict=True):
        if verdict and verdict.approved:
            state.approve(item)
        elif verdict:
            state.reject(item, rejection_message=verdict.reason)
    return state


async def _decide(
    state: RunState[Any], item: ToolApprovalItem, call: Call, branch: Branch, *, pauses: bool
) -> Verdict | None:
    if call in branch.finished_calls():
        return Verdict(approved=True, by=BY_STATE)
    approved, reason = _sdk.decision_on(state, item)

    async def from_state() -> Verdict:
        return Verdict(approved=bool(approved), by=BY_STATE, reason=reason)

    ask = None if approved is None else from_state
    verdict = await approve(call, branch=branch, flagged=ask is not None or not pauses, ask=ask)
    return None if verdict.by == "nobody" else verdict


def _call_of(item: ToolApprovalItem) -> Call:
    return _codec.to_call(item.raw_item)
