"""Interpret what a hook returns, as the CLI does."""

import json
from collections.abc import Iterable, Iterator

from flyteplugins.agents.core.adapter import Json

_SPECIFIC = "hookSpecificOutput"
# When hooks disagree, the CLI takes the one that comes last here.
_PERMISSIONS = (None, "allow", "ask", "defer", "deny")


def specific(output: Json) -> dict[str, Json]:
    """Return the part of a hook's output that belongs to its kind of event."""
    part = output.get(_SPECIFIC)
    return part if isinstance(part, dict) else {}


def before_call(**fields: Json) -> Json:
    """Build the output of a `PreToolUse` hook."""
    return {_SPECIFIC: {"hookEventName": "PreToolUse", **fields}}


def context(event: str, text: str) -> Json:
    """Build an output that gives the model more context."""
    return {_SPECIFIC: {"hookEventName": event, "additionalContext": text}}


def deny(reason: str) -> Json:
    return before_call(permissionDecision="deny", permissionDecisionReason=reason)


def stops(output: Json) -> bool:
    return output.get("continue_", output.get("continue")) is False


def restricts(output: Json) -> bool:
    """Whether the output of a `PreToolUse` hook keeps a call from running as the model asked for it."""
    part = specific(output)
    blocks = output.get("decision") == "block" or part.get("permissionDecision") in ("ask", "deny")
    return stops(output) or blocks or "updatedInput" in part


def denies(output: Json) -> bool:
    """Whether the output of a `PreToolUse` hook keeps a call from running at all."""
    return stops(output) or output.get("decision") == "block" or specific(output).get("permissionDecision") == "deny"


def decides(output: Json) -> bool:
    """Whether the output changes the course of the run. A hook whose output does not has only observed."""
    return stops(output) or bool(output.get("decision") or specific(output).keys() - {"hookEventName"})


def merge(outputs: Iterable[Json]) -> Json:
    """Combine the outputs of several hooks into one with the same effect."""
    outputs = sorted(outputs, key=lambda output: (_permission_rank(output), stops(output)))
    merged = {name: value for output in outputs for name, value in output.items()}
    parts = {name: value for output in outputs for name, value in specific(output).items()}
    if contexts := [text for output in outputs if (text := specific(output).get("additionalContext"))]:
        parts["additionalContext"] = "\n".join(contexts)
    return merged | ({_SPECIFIC: parts} if parts else {}) | ({"continue_": False} if any(map(stops, outputs)) else {})


def _permission_rank(output: Json) -> int:
    permission = specific(output).get("permissionDecision")
    return _PERMISSIONS.index(permission) if permission in _PERMISSIONS else 0


def feedback(event: str, tool: str, output: Json) -> Iterator[str]:
    """Yield what the CLI tells the model about the output of a hook that ran around a call."""
    if output.get("decision") == "block":
        reason = output.get("reason") or "Blocked by hook"
        yield f'{event}:{tool} hook blocking error from command: "callback": {reason}'
    if context := specific(output).get("additionalContext"):
        yield f"{event}:{tool} hook additional context: {context}"


def of_command(response: Json) -> Json:
    """Return the output of a hook from a settings file or a plugin, given the CLI's `hook_response` message."""
    if response.get("exit_code") == 2:
        return {"decision": "block", "reason": response.get("stderr", "")}
    try:
        output = json.loads(response.get("stdout", ""))
    except ValueError:
        return {}
    return output if isinstance(output, dict) else {}
