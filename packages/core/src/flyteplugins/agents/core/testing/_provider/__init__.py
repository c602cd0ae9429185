"""A model provider on loopback that follows a script, and is as particular about history as the real ones."""

from ._server import ScriptedProvider
from ._types import Call, Conversation, Exchange, Failure, Hangup, Reply, Script, ToolResult

__all__ = ["Call", "Conversation", "Exchange", "Failure", "Hangup", "Reply", "Script", "ScriptedProvider", "ToolResult"]
