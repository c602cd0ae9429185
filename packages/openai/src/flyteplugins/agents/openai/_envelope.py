"""The fields of a streamed `Response` other than its output and usage, which a replayed stream must show again.

Most are the same in every turn, so a turn records only those that have changed.
"""

from collections.abc import Mapping
from typing import Any

from openai.types.responses import Response

from flyteplugins.agents.core.adapter import Json

from . import _codec

_NOT_STORED = {"id", "object", "status", "output", "usage", "prompt"}


def changed_fields(response: Response, earlier: Mapping[str, Json]) -> dict[str, Json]:
    fields = response.model_dump(mode="json", exclude=_NOT_STORED, exclude_unset=True, by_alias=True, warnings=False)
    fields["tools"] = [_codec.without_ignored_keys(tool) for tool in fields.get("tools") or ()]
    fields["instructions"] = bool(fields.get("instructions"))  # A replay has the text in its request.
    fields = dict.fromkeys(earlier) | fields
    return {name: value for name, value in fields.items() if name not in earlier or earlier[name] != value}


def for_replay(recorded: Mapping[str, Json], model: str, request: Mapping[str, Any]) -> dict[str, Json]:
    """Return the fields for a replayed turn. One that was not streamed has none, and gets those that are required."""
    fields = {"created_at": 0.0, "model": model, "parallel_tool_calls": False, "tool_choice": "auto", "tools": []}
    return {
        **fields,
        **recorded,
        "instructions": request["system_instructions"] if recorded.get("instructions") else None,
    }
