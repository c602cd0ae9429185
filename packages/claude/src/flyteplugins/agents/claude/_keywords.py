"""The types of the keywords of `run_agent` and `tool`. A test compares them with the SDK's signatures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

from claude_agent_sdk import (
    AgentDefinition,
    CanUseTool,
    ClaudeAgentOptions,
    EffortLevel,
    HookMatcher,
    McpServerConfig,
    PermissionMode,
    SandboxSettings,
    SdkBeta,
    SdkPluginConfig,
    SessionStore,
    SessionStoreFlushMode,
    SettingSource,
    TaskBudget,
    ThinkingConfig,
    ToolAnnotations,
)
from claude_agent_sdk.types import HookEvent, SystemPromptCustom, SystemPromptFile, SystemPromptPreset

from flyteplugins.agents.core.adapter import AgentKeywords, ToolOptions

SystemPrompt: TypeAlias = str | SystemPromptPreset | SystemPromptCustom | SystemPromptFile


class RunKeywords(AgentKeywords, total=False):
    """The keywords of `run_agent`: those that every adapter has, and the fields of `ClaudeAgentOptions`.

    `options` is another name for `agent`, and `system_prompt` for `instructions`.
    """

    model: str | None
    instructions: SystemPrompt | None
    options: ClaudeAgentOptions | None
    allowed_tools: list[str]
    system_prompt: SystemPrompt | None
    mcp_servers: dict[str, McpServerConfig] | str | Path
    strict_mcp_config: bool
    permission_mode: PermissionMode | None
    continue_conversation: bool
    resume: str | None
    session_id: str | None
    max_budget_usd: float | None
    disallowed_tools: list[str]
    fallback_model: str | None
    betas: list[SdkBeta]
    permission_prompt_tool_name: str | None
    cwd: str | Path | None
    cli_path: str | Path | None
    settings: str | None
    add_dirs: list[str | Path]
    env: dict[str, str]
    extra_args: dict[str, str | None]
    max_buffer_size: int | None
    debug_stderr: Any
    stderr: Callable[[str], None] | None
    can_use_tool: CanUseTool | None
    hooks: dict[HookEvent, list[HookMatcher]] | None
    user: str | None
    include_partial_messages: bool
    include_hook_events: bool
    forward_subagent_text: bool
    verbatim_prompts: bool
    wait_for_background_agents: bool
    fork_session: bool
    resume_session_at: str | None
    resume_drops_turn: str | None
    agents: dict[str, AgentDefinition] | None
    setting_sources: list[SettingSource] | None
    skills: list[str] | Literal["all"] | None
    sandbox: SandboxSettings | None
    plugins: list[SdkPluginConfig]
    max_thinking_tokens: int | None
    thinking: ThinkingConfig | None
    effort: EffortLevel | None
    output_format: dict[str, Any] | None
    enable_file_checkpointing: bool
    session_store: SessionStore | None
    session_store_flush: SessionStoreFlushMode
    load_timeout_ms: int
    task_budget: TaskBudget | None
    client_app: str | None
    ask_when_auto_mode_cannot_check: bool


class ToolKeywords(ToolOptions, total=False):
    """The keywords of `tool`: those that every adapter has, and the SDK's `annotations`."""

    annotations: ToolAnnotations | None
