"""Refuse the SDK features that cannot be recorded."""

from collections.abc import Iterator

from claude_agent_sdk import ClaudeAgentOptions

from . import _cli, _settings

_PROVIDERS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock's Mantle endpoint",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "Claude Platform on AWS",
    "CLAUDE_CODE_USE_VERTEX": "Google Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Claude Platform on Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
}
_SESSION_OPTIONS = ("resume", "continue_conversation", "session_id", "session_store")
_SESSION_FLAGS = ("resume", "continue", "session-id")
_DIRECT = "Use the Anthropic API, directly or through ANTHROPIC_BASE_URL."


def find(input: object, options: ClaudeAgentOptions) -> tuple[str, str] | None:
    """Return the first thing in a run that cannot be recorded, and what to do instead."""
    return next(_unrecordable(input, options), None)


def _unrecordable(input: object, options: ClaudeAgentOptions) -> Iterator[tuple[str, str]]:
    if not isinstance(input, str | list):
        yield "A stream of prompts", "Pass text, or a list of content blocks."

    environment = _settings.environment(options)
    for variable, provider in _PROVIDERS.items():
        if environment.get(variable, "").strip().lower() in ("1", "true", "yes", "on"):
            yield f"Claude on {provider} ({variable})", _DIRECT
    if environment.get("ANTHROPIC_UNIX_SOCKET"):
        yield "A provider behind ANTHROPIC_UNIX_SOCKET", _DIRECT

    sessions = [f"{name}=" for name in _SESSION_OPTIONS if getattr(options, name) not in (None, False)]
    for name in (*sessions, *(f"--{flag}" for flag in _SESSION_FLAGS if flag in options.extra_args)):
        yield f"A run with {name}", "A retry would add its messages to the session twice. Use memory_key=."

    approvals = ["permission_prompt_tool_name="] if options.permission_prompt_tool_name else []
    if (options.hooks or {}).get("PermissionRequest"):
        approvals.append("a PermissionRequest hook")
    for name in approvals:
        yield f"Approval through {name}", "Decide in can_use_tool."

    for name, agent in (options.agents or {}).items():
        if agent.background:
            yield f"The background agent {name!r}", "Remove background=True."
    for name in options.tools if isinstance(options.tools, list) else ():
        if name in _cli.UNRECORDABLE_TOOLS:
            yield f"The built-in tool `{name}`", "Its effects continue after the call ends. Leave it out."
