"""The keywords of `run_agent`, `FlyteDurability` and `tool`. A test compares them with the SDK's signatures."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypedDict

from google.adk.agents import RunConfig
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.artifacts import BaseArtifactService
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.memory import BaseMemoryService
from google.adk.models import BaseLlm
from google.adk.plugins import BasePlugin
from google.adk.sessions import BaseSessionService
from google.genai import types

from flyteplugins.agents.core import CodeLimits
from flyteplugins.agents.core.adapter import AgentKeywords, RecordingKeywords, ToolOptions


class RunnerKeywords(TypedDict, total=False):
    """The keywords of `Runner` and `Runner.run_async` that `run_agent` takes."""

    app_name: str | None
    user_id: str | None
    session_id: str | None
    session_service: BaseSessionService | None
    artifact_service: BaseArtifactService | None
    memory_service: BaseMemoryService | None
    credential_service: BaseCredentialService | None
    auto_create_session: bool
    plugins: Sequence[BasePlugin] | None
    state_delta: dict[str, Any] | None
    run_config: RunConfig | dict[str, Any] | None


class RunKeywords(AgentKeywords, RunnerKeywords, total=False):
    """The keywords of `run_agent`: those that every adapter has, and those of ADK's `Runner`."""

    model: str | BaseLlm | None
    instructions: str | Callable[[ReadonlyContext], str | Awaitable[str]] | None


class DurabilityKeywords(RecordingKeywords, total=False):
    """The keywords of `FlyteDurability`. There is no `memory_key`, since the session holds the conversation."""

    code_mode: bool | CodeLimits


class ToolKeywords(ToolOptions, total=False):
    """The keywords of `tool`: those that every adapter has, and those of `FunctionTool` and `BaseTool`."""

    require_confirmation: bool | Callable[..., bool | Awaitable[bool]]
    title: str | None
    is_long_running: bool
    custom_metadata: dict[str, Any] | None
    behavior: types.Behavior | None
    response_scheduling: types.FunctionResponseScheduling | None
