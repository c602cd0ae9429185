"""The native `Agent` behind the five names that every adapter has, for typed output, usage and streaming."""

from ._agent.loop import OutOfTurnsError, entrypoints
from ._tools.generic import tool

run_agent = entrypoints.run_agent
run_agent_sync = entrypoints.run_agent_sync
run_agent_result = entrypoints.run_agent_result
stream_agent = entrypoints.stream_agent

__all__ = ["OutOfTurnsError", "run_agent", "run_agent_result", "run_agent_sync", "stream_agent", "tool"]
