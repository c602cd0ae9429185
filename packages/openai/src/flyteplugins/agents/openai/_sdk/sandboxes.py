"""The workspaces of the SDK's sandbox sessions."""

from pathlib import Path
from typing import Any

from flyteplugins.agents.core.adapter import private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import RunState
    from agents.sandbox.session import BaseSandboxSession, SandboxSession

    require(RunState, "_sandbox")
    require(SandboxSession, "_inner")
    require(BaseSandboxSession, "_start_workspace", "_reapply_ephemeral_manifest_on_resume")


def sandbox_roots(state: RunState[Any]) -> list[Path]:
    """Return the workspaces of the sandbox sessions that a paused run had."""
    saved: dict[str, Any] = state._sandbox or {}
    sessions = [saved, *saved.get("sessions_by_agent", {}).values()]
    return [Path(one["session_state"]["manifest"]["root"]) for one in sessions if "session_state" in one]


def start_on_existing_files(session: SandboxSession) -> None:
    """Have a session keep its workspace when it starts, and not fill it from its manifest or its snapshot."""
    vars(session._inner)["_start_workspace"] = session._inner._reapply_ephemeral_manifest_on_resume
