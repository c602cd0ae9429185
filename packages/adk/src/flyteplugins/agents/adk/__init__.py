"""Durable runs of Google ADK agents."""

import importlib.util

if importlib.util.find_spec("flyteplugins.agents.core.adapter") is None:
    raise ImportError(
        "The installed flyteplugins-agents-core is an unrelated package from PyPI that shares the name. Uninstall it, "
        "and install packages/core from the repository that this adapter came from."
    )

from ._durability import FlyteDurability
from ._entrypoints import run_agent, run_agent_result, run_agent_sync, stream_agent
from ._tools import tool
from ._transform import transform_agent

__all__ = [
    "FlyteDurability",
    "run_agent",
    "run_agent_result",
    "run_agent_sync",
    "stream_agent",
    "tool",
    "transform_agent",
]
