"""Durable runs of Claude Agent SDK agents."""

import importlib.util

if importlib.util.find_spec("flyteplugins.agents.core.adapter") is None:
    raise ImportError(
        "The installed flyteplugins-agents-core is an unrelated package from PyPI that shares the name. Uninstall it, "
        "and install packages/core from the repository that this adapter came from."
    )

from . import _sdk as _sdk  # First, so that an SDK that lacks one of its private names fails with a clear message.
from ._builtin import builtin
from ._client import ClaudeSDKClient
from ._entrypoints import run_agent, run_agent_result, run_agent_sync, stream_agent
from ._query import query
from ._tools import tool

__all__ = [
    "ClaudeSDKClient",
    "builtin",
    "query",
    "run_agent",
    "run_agent_result",
    "run_agent_sync",
    "stream_agent",
    "tool",
]
