"""Durable runs of OpenAI Agents SDK agents."""

import importlib.util

if importlib.util.find_spec("flyteplugins.agents.core.adapter") is None:
    raise ImportError(
        "The installed flyteplugins-agents-core is an unrelated package from PyPI that shares the name. Uninstall it, "
        "and install packages/core from the repository that this adapter came from."
    )

from . import _sdk  # noqa: F401 - it comes first, to explain an SDK that lacks a name
from ._entrypoints import run_agent, run_agent_result, run_agent_sync, stream_agent
from ._runner import Runner
from ._tools import tool

__all__ = ["Runner", "run_agent", "run_agent_result", "run_agent_sync", "stream_agent", "tool"]
