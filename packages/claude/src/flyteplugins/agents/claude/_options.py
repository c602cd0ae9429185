"""Build `ClaudeAgentOptions` or take the user's, and make the copy of them that the CLI gets."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, SdkMcpTool, create_sdk_mcp_server

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Json, Request, unrecordable

from . import _cli, _codec, _gateway, _provider, _settings, _tools

_KEYWORDS = {"options", *(field.name for field in dataclasses.fields(ClaudeAgentOptions))} - {
    "tools",
    "model",
    "max_turns",
}
_SETTINGS = ("betas", "effort", "max_thinking_tokens", "output_format", "task_budget", "thinking")
# The SDK fails on a longer message from the CLI, and by default that is 1 MiB: less than one image.
_BUFFER = 256 * 2**20
_RECORDING = {**_cli.HINTS, _cli.NO_BACKGROUND: "1"}


def from_request(request: Request[Any, ClaudeAgentOptions]) -> ClaudeAgentOptions:
    request.check_extra(_KEYWORDS)
    keywords = dict(request.extra)
    prebuilt = keywords.pop("options", None)
    if prebuilt is not None and request.agent is not None:
        raise ConfigError("options= and agent= are two names for a prebuilt agent. Pass one of them.")
    prebuilt = request.agent if prebuilt is None else prebuilt
    if request.max_turns is not None:
        keywords["max_turns"] = request.max_turns
    if prebuilt is None:
        return _build(request, keywords)
    if not isinstance(prebuilt, ClaudeAgentOptions):
        raise ConfigError(f"A prebuilt agent must be a `ClaudeAgentOptions`, not a {type(prebuilt).__name__}.")
    if building := [key for key in ("model", "instructions") if getattr(request, key) is not None]:
        raise ConfigError(f"{building[0]}= builds an agent, and options= is one already. Set it in your options.")
    return replace(prebuilt, **keywords)


def _build(request: Request[Any, ClaudeAgentOptions], keywords: dict[str, Any]) -> ClaudeAgentOptions:
    """Build an agent with only what was asked for. The SDK's default has a shell, and reads local settings."""
    if request.instructions is not None and "system_prompt" in keywords:
        raise ConfigError("instructions= and system_prompt= are two names for one thing. Pass one of them.")
    if not isinstance(request.model, str | None):
        raise ConfigError(f"model= takes a model's name, not a {type(request.model).__name__}.")
    if not isinstance(request.instructions, str | dict | None):
        raise ConfigError(f"instructions= takes text or a preset, not a {type(request.instructions).__name__}.")
    defaults: dict[str, Any] = {
        "system_prompt": request.instructions,
        "setting_sources": [],
        "strict_mcp_config": True,
        "verbatim_prompts": True,
    }
    options = ClaudeAgentOptions(model=request.model, **defaults | keywords)
    built_in = [rule.partition("(")[0] for rule in options.allowed_tools if not rule.startswith("mcp__")]
    built_in += [name for name, wanted in (("Agent", options.agents), ("Skill", options.skills)) if wanted]
    return replace(options, tools=sorted(set(built_in)), env={"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1", **options.env})


def instructions(options: ClaudeAgentOptions) -> Json:
    prompt = options.system_prompt
    if not isinstance(prompt, dict) or prompt["type"] != "file":
        return prompt
    try:
        return Path(options.cwd or "", prompt["path"]).read_text(errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read the system prompt: {error}.") from error


def settings(options: ClaudeAgentOptions) -> dict[str, Json]:
    return {name: getattr(options, name) for name in _SETTINGS}


def with_tools(
    options: ClaudeAgentOptions, tools: Mapping[str, SdkMcpTool[Any]], run_in_process: _tools.RunInProcess
) -> ClaudeAgentOptions:
    """Return options that also have `tools`, and whose in-process servers call through `run_in_process`."""
    flags, given = dict(options.extra_args), options.mcp_servers
    servers: dict[str, Json] = dict(given) if isinstance(given, dict) else {}
    if given and not isinstance(given, dict):
        flags["mcp-config"] = str(given)
    if tools and _codec.SERVER in servers:
        raise ConfigError(f"tools= are served as the MCP server {_codec.SERVER!r}. Give yours another name.")
    if tools:
        servers[_codec.SERVER] = create_sdk_mcp_server(_codec.SERVER, tools=list(tools.values()))
    for name, server in servers.items():
        if server.get("type") == "sdk":
            known = tools if tools and name == _codec.SERVER else None
            servers[name] = {**server, "instance": _tools.recorded(server["instance"], run_in_process, known)}
    return replace(
        options,
        mcp_servers=servers,
        extra_args=flags,
        # The CLI does not ask `can_use_tool` about a tool that is allowed.
        allowed_tools=[*options.allowed_tools, *(() if options.can_use_tool else map(_codec.wire_name, tools))],
        max_buffer_size=options.max_buffer_size or _BUFFER,
    )


def through_gateway(
    options: ClaudeAgentOptions, url: str, hooks: Mapping[Any, list[HookMatcher]]
) -> ClaudeAgentOptions:
    """Return options that send the CLI's model requests to the gateway at `url`, and that have `hooks`."""
    environment, overrides = _settings.environment(options), {**_RECORDING, "ANTHROPIC_BASE_URL": url}
    if _provider.proxy(environment) and (exempt := _provider.no_proxy_hosts(environment)) != ["*"]:
        overrides |= dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join([*exempt, _gateway.HOST]))
    return replace(
        _override_settings(options, overrides),
        env={**options.env, **overrides},
        hooks=dict(hooks),
        # These messages are the only sign of what a hook from a settings file decided.
        include_hook_events=True,
        disallowed_tools=[*options.disallowed_tools, *_cli.UNRECORDABLE_TOOLS],
    )


def _override_settings(options: ClaudeAgentOptions, overrides: Mapping[str, str]) -> ClaudeAgentOptions:
    """Override what a settings file sets, through `settings`. That shows on the command line, so only if needed."""
    from_settings = _settings.variables(options)
    conflicts = {name: value for name, value in overrides.items() if from_settings.get(name, value) != value}
    if not conflicts:
        return options
    if (given := _settings.inline(options)) is None:
        raise unrecordable(
            f"A run whose settings set {next(iter(conflicts))}, with a file as settings=,",
            "Set the variable in env=, or pass the settings as JSON text.",
        )
    text = json.dumps({**given, "env": {**given.get("env", {}), **conflicts}})
    return replace(options, settings=text, extra_args={k: v for k, v in options.extra_args.items() if k != "settings"})
