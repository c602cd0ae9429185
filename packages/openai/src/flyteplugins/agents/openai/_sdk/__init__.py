"""Every use of the SDK's private API. Check this package first when the SDK is upgraded.

Each module checks at import that the names it relies on are still there.
"""

from .agent_tools import (
    agent_tool_keywords,
    agent_tool_runner,
    handoff_target,
    set_handoff_target,
    sub_agent_of,
    with_implementation,
)
from .models import raw_stream_usage, stream_usage, with_checked_stream, with_pool_for_this_loop
from .sandboxes import sandbox_roots, start_on_existing_files
from .sessions import SessionProxy
from .states import (
    decision_on,
    nested_state,
    replace_agents,
    set_first_agent,
    set_nested_state,
    show_state,
    state_context,
    take_unserialized,
    unlisted_agents,
)
from .streams import end_stream, mirror, new_stream, put_event, stops_after_turn, wait_for_consumer
from .tools import custom_data, invoke, mark_failed, needs_approval, set_custom_data, wait_for_input_guardrails

__all__ = [
    "SessionProxy",
    "agent_tool_keywords",
    "agent_tool_runner",
    "custom_data",
    "decision_on",
    "end_stream",
    "handoff_target",
    "invoke",
    "mark_failed",
    "mirror",
    "needs_approval",
    "nested_state",
    "new_stream",
    "put_event",
    "raw_stream_usage",
    "replace_agents",
    "sandbox_roots",
    "set_custom_data",
    "set_first_agent",
    "set_handoff_target",
    "set_nested_state",
    "show_state",
    "start_on_existing_files",
    "state_context",
    "stops_after_turn",
    "stream_usage",
    "sub_agent_of",
    "take_unserialized",
    "unlisted_agents",
    "wait_for_consumer",
    "wait_for_input_guardrails",
    "with_checked_stream",
    "with_implementation",
    "with_pool_for_this_loop",
]
