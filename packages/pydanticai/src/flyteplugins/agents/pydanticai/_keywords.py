"""The types of the keywords of `run_agent` and `tool`. A test compares them with the SDK's signatures."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic_ai import (
    AgentCapability,
    AgentInstructions,
    AgentModelSettings,
    AgentRetries,
    AgentSpec,
    CancellationToken,
    CompactionOptions,
    Conversation,
    DeferredToolResults,
    ModelMessage,
    RunUsage,
    ToolAnnotations,
    UsageLimits,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.agent.abstract import AgentMetadata
from pydantic_ai.messages import ToolKindLike
from pydantic_ai.models import Model
from pydantic_ai.tools import ArgsValidatorFunc, DocstringFormat, ToolPrepareFunc, ToolUIVisibility
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.workspaces import WorkspaceBackend, WorkspaceRef

from flyteplugins.agents.core.adapter import AgentKeywords, ToolOptions


class RunKeywords(AgentKeywords, total=False):
    """The keywords of `run_agent`: those that every adapter has, and those of `Agent.run`."""

    model: Model | str | None
    instructions: AgentInstructions[Any]
    conversation: Conversation | None
    message_history: Sequence[ModelMessage] | None
    deferred_tool_results: DeferredToolResults | None
    conversation_id: str | None
    user_id: str | None
    deps: Any
    model_settings: AgentModelSettings[Any] | None
    usage_limits: UsageLimits | None
    cancellation_token: CancellationToken | None
    timeout: float | None
    usage: RunUsage | None
    metadata: AgentMetadata[Any] | None
    retries: int | AgentRetries | None
    infer_name: bool
    toolsets: Sequence[AbstractToolset[Any]] | None
    event_stream_handler: EventStreamHandler[Any] | None
    capabilities: Sequence[AgentCapability[Any]] | None
    workspace: WorkspaceBackend | WorkspaceRef | Literal["new"] | None
    compact: bool | CompactionOptions
    spec: dict[str, Any] | AgentSpec | None


class ToolKeywords(ToolOptions, total=False):
    """The keywords of `tool`: those that every adapter has, and those of `pydantic_ai.Tool`."""

    max_retries: int | None
    prepare: ToolPrepareFunc[Any] | None
    args_validator: "ArgsValidatorFunc[Any, ...] | None"
    docstring_format: DocstringFormat
    require_parameter_descriptions: bool
    strict: bool | None
    sequential: bool
    metadata: dict[str, Any] | None
    tool_kind: "ToolKindLike | None"
    annotations: ToolAnnotations | None
    timeout: float | None
    durable: bool | None
    ui_visibility: ToolUIVisibility | None
    defer_loading: bool
    include_return_schema: bool | None
