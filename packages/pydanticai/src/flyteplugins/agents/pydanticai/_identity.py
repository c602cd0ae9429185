"""Give an id to a run that continues a paused one, and to one that a UI adapter starts for a server's request."""

import dataclasses
import itertools
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, RunContext, ToolCallPart

from flyteplugins.agents.core import NotFoundError, RunInfo, Runs, fingerprint
from flyteplugins.agents.core.adapter import RunOptions

from . import _codec, _sdk

REQUEST_PREFIX = "request-"


def open_calls(history: Sequence[ModelMessage]) -> list[ToolCallPart]:
    """Return the calls of the history's last response that have no result."""
    answered: set[str | None] = set()
    for message in reversed(history):
        if isinstance(message, ModelResponse):
            return [call for call in message.tool_calls if call.tool_call_id not in answered]
        answered.update(
            part.tool_call_id for part in message.parts if part.part_kind in ("tool-return", "retry-prompt")
        )
    return []


async def for_continuation(options: RunOptions, history: Sequence[ModelMessage]) -> RunOptions:
    """If `run_id` names the run that paused this conversation, return options with an id for this continuation."""
    if not (options.run_id and (pending := open_calls(history))):
        return options
    found = await _find(options.run_id)
    requests = found.output if found and isinstance(found.output, dict) else {}
    paused = [
        call for kind in ("calls", "approvals") if isinstance(calls := requests.get(kind), list) for call in calls
    ]
    asked = Counter(call.tool_call_id for one in history if isinstance(one, ModelResponse) for call in one.tool_calls)
    if not any(isinstance(call, dict) and call.get("tool_call_id") in asked for call in paused):
        return options
    # Some providers use the same ids in every turn.
    key = fingerprint({"calls": [[call.tool_call_id, asked[call.tool_call_id]] for call in pending]})
    return dataclasses.replace(options, run_id=f"{options.run_id}-continued-{key[:8]}")


async def default_id(ctx: RunContext[Any], name: str) -> str | None:
    """The id of a run that has none from `FlyteDurability`, a task or a job."""
    if ctx.run_id and not _is_generated(ctx.run_id):
        return ctx.run_id
    if not _sdk.is_from_ui_adapter(ctx):
        return None
    pending = [call.tool_call_id for call in open_calls(ctx.messages)]
    request = {
        "agent": name,
        "user": ctx.user_id,
        "conversation": ctx.conversation_id,
        "input": _codec.to_input(ctx.prompt, ctx.messages),
        "calls": pending,
    }
    first = f"{REQUEST_PREFIX}{fingerprint(request)[:20]}"
    if pending:  # However often a client sends its approval, the tool runs once.
        return first
    # A client that has had its answer sends the same messages again to get another.
    for run_id in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
        if (found := await _find(run_id)) is None or found.status != "finished":
            break
    return run_id


def is_for_request(run_id: str, ctx: RunContext[Any]) -> bool:
    """Whether a run's id is one that `default_id` has made for a UI adapter's request."""
    return run_id.startswith(REQUEST_PREFIX) and _sdk.is_from_ui_adapter(ctx)


def _is_generated(run_id: str) -> bool:
    """The SDK gives a version 7 UUID to a run whose caller gave it no id."""
    try:
        return uuid.UUID(run_id).version == 7
    except ValueError:
        return False


async def _find(run_id: str) -> RunInfo | None:
    try:
        return await Runs().get(run_id)
    except NotFoundError:
        return None
