"""Refuse the SDK features that cannot be recorded."""

import functools
import logging
from collections.abc import Iterator

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core.adapter import AgentKeywords, unrecordable

from . import _cli, _settings
from ._stored_session import UUID

logger = logging.getLogger("flyteplugins.agents")

_PROVIDERS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock's Mantle endpoint",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "Claude Platform on AWS",
    "CLAUDE_CODE_USE_VERTEX": "Google Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Claude Platform on Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
}
_SESSION_FLAGS = ("resume", "continue", "session-id", "fork-session", "from-pr")
_BARE = "CLAUDE_CODE_SIMPLE"
INSTEAD_OF_REWIND = (
    "A new CLI has no checkpoints of the edits that it replays. Pass folder=, and get the files of any step from "
    "`flyte agents files`."
)
_DIRECT = "Use the Anthropic API, directly or through ANTHROPIC_BASE_URL."


def find(options: ClaudeAgentOptions) -> tuple[str, str] | None:
    """Return the first thing in a run that cannot be recorded, and what to do instead."""
    return next(_unrecordable(options), None)


def check_checkpointing(options: ClaudeAgentOptions, keywords: AgentKeywords) -> None:
    """Refuse the options of a program that means to call `rewind_files`, on this client or on a later one."""
    if not keywords.get("durable", True):
        return
    if options.enable_file_checkpointing:
        raise unrecordable("A run with enable_file_checkpointing, which rewind_files() needs,", INSTEAD_OF_REWIND)
    if _settings.is_on(_settings.environment(options), _cli.CHECKPOINTING):
        raise unrecordable(f"A run with {_cli.CHECKPOINTING}, which rewind_files() needs,", INSTEAD_OF_REWIND)


def warn_of_foreground_agents(options: ClaudeAgentOptions) -> None:
    """Say once that the agents in the options do not run in the background, where the CLI would start them."""
    if options.agents and _cli.NO_BACKGROUND not in _settings.environment(options):
        _warn_of_foreground_once()


@functools.cache
def _warn_of_foreground_once() -> None:
    logger.warning(
        "Work in the background cannot be recorded, so the main agent waits for each sub-agent, which it would not "
        "always do under the bare SDK. To silence this warning, set %s=1 in the options' env=.",
        _cli.NO_BACKGROUND,
    )


def warn_of_missing_tools(options: ClaudeAgentOptions) -> None:
    """Say once which of the SDK's default tools a run goes without. One that is asked for by name is refused."""
    if not isinstance(options.tools, list):
        _warn_once(tuple(name for name in _cli.UNRECORDABLE_TOOLS if name not in options.disallowed_tools))


@functools.cache
def _warn_once(tools: tuple[str, ...]) -> None:
    if tools:
        logger.warning(
            "These default tools of the Claude Agent SDK cannot be recorded, so the model is not offered them: %s. "
            "To silence this warning, list the tools that you want in the options' tools=.",
            ", ".join(tools),
        )


def _unrecordable(options: ClaudeAgentOptions) -> Iterator[tuple[str, str]]:
    environment = _settings.environment(options)
    for variable, provider in _PROVIDERS.items():
        if _settings.is_on(environment, variable):
            yield f"Claude on {provider} ({variable})", _DIRECT
    if environment.get("ANTHROPIC_UNIX_SOCKET"):
        yield "A provider behind ANTHROPIC_UNIX_SOCKET", _DIRECT

    for flag in _SESSION_FLAGS:
        if flag in options.extra_args:
            yield (
                f"A run with --{flag} in extra_args",
                "Use the options resume=, continue_conversation= or session_id=.",
            )
    for name in ("resume", "session_id"):
        if (given := getattr(options, name)) and not UUID.fullmatch(given):
            yield f"A run with {name}={given!r}", "Pass the session's id, which is a UUID."

    approvals = ["permission_prompt_tool_name="] if options.permission_prompt_tool_name else []
    if (options.hooks or {}).get("PermissionRequest"):
        approvals.append("a PermissionRequest hook")
    for name in approvals:
        yield f"Approval through {name}", "Decide in can_use_tool."

    for name, agent in (options.agents or {}).items():
        if agent.background:
            yield f"The background agent {name!r}", "Remove background=True."
    if _cli.NO_BACKGROUND in environment and not _settings.is_on(environment, _cli.NO_BACKGROUND):
        yield f"Work in the background ({_cli.NO_BACKGROUND} is off)", "Unset the variable."
    for name in _named_tools(options):
        if name in _cli.UNRECORDABLE_TOOLS and name not in options.disallowed_tools:
            yield f"The built-in tool `{name}`", "Its effects continue after the call ends. Leave it out."

    if _has_tools_in_cli(options) and ("bare" in options.extra_args or _settings.is_on(environment, _BARE)):
        yield (
            f"A built-in or external MCP tool under --bare or {_BARE}",
            "That mode turns off the hooks that keep a finished call from running again. Leave it out.",
        )


def _named_tools(options: ClaudeAgentOptions) -> list[str]:
    """Return the built-in tools that the options both have and ask for by name."""
    if isinstance(options.tools, list):
        return options.tools
    of_agents = [name for agent in (options.agents or {}).values() for name in agent.tools or ()]
    return [rule.partition("(")[0] for rule in (*options.allowed_tools, *of_agents)]


def _has_tools_in_cli(options: ClaudeAgentOptions) -> bool:
    servers = options.mcp_servers
    external = any(server.get("type") != "sdk" for server in servers.values()) if isinstance(servers, dict) else servers
    return options.tools != [] or bool(external) or "mcp-config" in options.extra_args
