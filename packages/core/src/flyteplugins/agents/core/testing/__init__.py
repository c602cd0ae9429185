"""The test kit: a scripted provider, a clean environment, and the checks that every adapter passes."""

import importlib.util
from typing import TYPE_CHECKING, Any

from ._driver import Driver
from ._isolation import clean_environment, loopback_only
from ._mcp import McpServer
from ._provider import Call, Conversation, Failure, Hangup, Reply, ScriptedProvider
from ._replay import replaying
from ._surface import assert_adapter_conforms

if TYPE_CHECKING:
    from ._generated.agent import GeneratedAgent
    from ._suite import ConformanceSuite
    from ._world import World

__all__ = [
    "Call",
    "ConformanceSuite",
    "Conversation",
    "Driver",
    "Failure",
    "GeneratedAgent",
    "Hangup",
    "McpServer",
    "Reply",
    "ScriptedProvider",
    "World",
    "assert_adapter_conforms",
    "clean_environment",
    "loopback_only",
    "replaying",
]


def __getattr__(name: str) -> Any:
    if name == "World":
        return importlib.import_module("._world", __name__).World
    if name == "GeneratedAgent":
        return importlib.import_module("._generated.agent", __name__).GeneratedAgent
    if name != "ConformanceSuite":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not all(map(importlib.util.find_spec, ("mcp", "pytest", "pytest_asyncio"))):
        raise ImportError(
            "The conformance suite needs the `testing` extra. In a clone of the repository: "
            'pip install "./packages/core[testing]"'
        )
    importlib.import_module("pytest").register_assert_rewrite(f"{__name__}._suite")
    return importlib.import_module("._suite", __name__).ConformanceSuite
