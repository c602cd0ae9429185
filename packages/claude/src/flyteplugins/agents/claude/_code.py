"""Code mode: offer an agent's tools as functions. Those calls bypass the CLI, so we connect to MCP servers here."""

import contextlib
import dataclasses
import fnmatch
from collections.abc import Collection, Sequence
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, SdkMcpTool, create_sdk_mcp_server
from flyte.ai.agents import MCPServerSpec

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Function, Json, RunOptions, check_names, code_tool, mcp_functions

from . import _cli, _codec, _tools


async def apply_code_mode(
    stack: contextlib.AsyncExitStack,
    options: ClaudeAgentOptions,
    tools: Sequence[SdkMcpTool[Any]],
    builtins: Collection[str],
    run: RunOptions,
) -> tuple[ClaudeAgentOptions, list[SdkMcpTool[Any]]]:
    """Return the options without their MCP servers, and a `run_code` tool that replaces those and `tools`."""
    _check(options, builtins)
    assert isinstance(options.mcp_servers, dict)
    functions = [Function.of(core_tool) for made in tools if (core_tool := _tools.core_tool_of(made))]
    servers: dict[str, Json] = dict(options.mcp_servers)
    if native := [made for made in tools if not _tools.core_tool_of(made)]:
        servers[_codec.SERVER] = create_sdk_mcp_server(_codec.SERVER, tools=native)
    functions = [function for function in functions if _permitted(options, _codec.SERVER, function.name)]
    for name, config in servers.items():
        listed = await stack.enter_async_context(mcp_functions(_spec(name, config), config.get("instance")))
        functions += [function for function in listed if _permitted(options, name, function.name)]
    check_names(function.name for function in functions)
    run_code = code_tool(functions, run)
    # By default the CLI cuts a tool's description at 2,048 characters, and that of `run_code` has every stub.
    env = {**options.env, _cli.DESCRIPTION_LIMIT: "1000000"}
    return dataclasses.replace(options, mcp_servers={}, env=env), [_tools.tool(run_code, description=run_code.__doc__)]


def _check(options: ClaudeAgentOptions, builtins: Collection[str]) -> None:
    guards = {
        "can_use_tool": options.can_use_tool,
        "a PreToolUse hook": (options.hooks or {}).get("PreToolUse"),
        "agents=": options.agents,
        "builtin() for an MCP tool": any(name.startswith("mcp__") for name in builtins),
        "a file as mcp_servers=": not isinstance(options.mcp_servers, dict),
    }
    if found := next((name for name, given in guards.items() if given), None):
        raise ConfigError(
            f"code_mode= cannot be combined with {found}, because calls made from code would bypass it. "
            "Leave one of them out. tool(..., requires_approval=) does work in code mode."
        )


def _spec(name: str, config: Json) -> MCPServerSpec:
    if "url" in config:
        return MCPServerSpec(name=name, url=config["url"], headers=config.get("headers"), transport=config["type"])
    return MCPServerSpec(name=name, command=[config.get("command", ""), *config.get("args", ())], env=config.get("env"))


def _permitted(options: ClaudeAgentOptions, server: str, tool: str) -> bool:
    def named(rules: Sequence[str]) -> bool:
        whole = f"mcp__{server}__{tool}"
        return any(rule == f"mcp__{server}" or fnmatch.fnmatchcase(whole, rule) for rule in rules)

    allowed = server == _codec.SERVER or options.permission_mode == "bypassPermissions" or named(options.allowed_tools)
    return allowed and not named(options.disallowed_tools)
