"""The native `Agent` behind the five names that every adapter has, for typed output, usage and streaming."""

from ._agent.entrypoints import run_agent, run_agent_result, run_agent_sync, stream_agent
from ._agent.loop import OutOfTurnsError
from ._tools.generic import tool

__all__ = ["OutOfTurnsError", "run_agent", "run_agent_result", "run_agent_sync", "stream_agent", "tool"]
