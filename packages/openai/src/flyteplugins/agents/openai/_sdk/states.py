"""The parts of a `RunState` and of a result that the SDK keeps to itself."""

import copy
from collections.abc import Callable
from typing import Any

from flyteplugins.agents.core.adapter import private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import (
        Agent,
        RunResult,
        RunResultStreaming,
        RunState,
        ToolApprovalItem,
        ToolCallOutputItem,
        agent_tool_state,
    )
    from agents._run_state_agent_identity import _iter_agent_graph
    from agents._tool_identity import get_tool_approval_item_call_id
    from agents.result import RunResultBase
    from agents.run_state import _SerializedAgentToolRunResult
    from agents.tool_context import ToolContext

    _GUARDRAIL_RESULTS = [f"_{kind}_guardrail_results" for kind in ("input", "output", "tool_input", "tool_output")]
    require(RunState, "_context", "_starting_agent", "_current_agent", "_current_step", "_find_nested_approval_state")
    require(RunState, "_session_items", "_generated_items", "_model_responses", "_last_processed_response")
    require(RunState, "_nested_history_owned_session_item_refs", *_GUARDRAIL_RESULTS)
    require(RunResultBase, "_starting_agent_for_state", "_current_step_for_state")
    require(RunResultBase, "_nested_history_owned_session_item_refs")
    require(RunResult, "_last_agent", "_model_input_items", "_last_processed_response")
    require(RunResultStreaming, "_state", "_model_input_items", "_last_processed_response")
    require(agent_tool_state, "get_agent_tool_state_scope", "peek_agent_tool_run_result")
    require(agent_tool_state, "drop_agent_tool_run_result", "record_agent_tool_run_result")
    require(agent_tool_state, "record_agent_tool_resume_state")


def state_context(state: RunState[Any]) -> object:
    return state._context and state._context.context


def decision_on(state: RunState[Any], item: ToolApprovalItem) -> tuple[bool | None, str | None]:
    """Return whether an interruption has been approved, or `None` if it is open, and the message of a rejection."""
    state, item = state._find_nested_approval_state(item) or (state, item)
    assert state._context
    call = item.tool_name or "", get_tool_approval_item_call_id(item) or ""
    keywords: dict[str, Any] = {"tool_namespace": item.tool_namespace, "existing_pending": item}
    return state._context.get_approval_status(*call, **keywords), state._context.get_rejection_message(
        *call, **keywords
    )


def unlisted_agents(state: RunState[Any]) -> list[Agent[Any]]:
    """Return the first agent of a state, and then those that the SDK cannot find from it. Without any, return none."""
    if (first := state._starting_agent) is None:
        return []
    listed = {agent.name for agent in _iter_agent_graph(first)}
    met = [state._current_agent, *(item.agent for item in (*state._session_items, *state._generated_items))]
    unlisted = {id(agent): agent for agent in met if agent and agent.name not in listed}
    return [first, *unlisted.values()] if unlisted else []


def set_first_agent(state: RunState[Any], agent: Agent[Any]) -> None:
    state._starting_agent = agent


def take_unserialized(state: RunState[Any], source: RunState[Any]) -> None:
    """Give a state that was read from JSON the objects of `source` that JSON could only describe."""
    if source._context and state._context and type(source._context) is not type(state._context):
        wrapper = copy.copy(source._context)  # It is of the user's own subclass.
        vars(wrapper).update(vars(state._context))
        state._context = wrapper
    for name in _GUARDRAIL_RESULTS:
        setattr(state, name, list(getattr(source, name)))
    outputs = {item.call_id: item.output for item in source._session_items if isinstance(item, ToolCallOutputItem)}
    for item in (*state._session_items, *state._generated_items):
        if isinstance(item, ToolCallOutputItem):
            item.output = outputs.get(item.call_id, item.output)


def show_state(result: RunResult | RunResultStreaming, state: RunState[Any]) -> None:
    """Make a result show `state`, and give a copy of it from `to_state`."""
    assert state._context
    result.context_wrapper, result.interruptions = state._context, state.get_interruptions()
    result.new_items, result._model_input_items = list(state._session_items), list(state._generated_items)
    result.raw_responses, result._last_processed_response = list(state._model_responses), state._last_processed_response
    result._nested_history_owned_session_item_refs = list(state._nested_history_owned_session_item_refs)
    result._current_step_for_state = state._current_step
    vars(result).pop("_checkpoint_nested_state_templates", None)
    if isinstance(result, RunResultStreaming):
        result._state = state


def replace_agents(result: RunResult | RunResultStreaming, replacement: Callable[[Any], Any]) -> None:
    """Replace the first and the last agent of a result."""
    result._starting_agent_for_state = replacement(result._starting_agent_for_state)
    if isinstance(result, RunResult):
        result._last_agent = replacement(result.last_agent)
    else:
        result.current_agent = replacement(result.last_agent)
        result._state._starting_agent = replacement(result._state._starting_agent)


def nested_state(context: ToolContext[Any]) -> RunState[Any] | None:
    """Return the state of the sub-agent's run that is paused within this call, if there is one."""
    scope = agent_tool_state.get_agent_tool_state_scope(context)
    found = context.tool_call and agent_tool_state.peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return found.to_state() if found and found.interruptions else None


def set_nested_state(context: ToolContext[Any], state: RunState[Any] | None, *, resuming: bool = False) -> None:
    """Tell the SDK that a sub-agent's run is paused within this call, is to be resumed from `state`, or neither."""
    if (call := context.tool_call) is None:
        return
    scope = agent_tool_state.get_agent_tool_state_scope(context)
    agent_tool_state.drop_agent_tool_run_result(call, scope_id=scope)
    if state and resuming:
        agent_tool_state.record_agent_tool_resume_state(call, state, scope_id=scope)
    elif state:
        paused: Any = _SerializedAgentToolRunResult(state)
        agent_tool_state.record_agent_tool_run_result(call, paused, scope_id=scope)
