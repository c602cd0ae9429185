"""Any kind of tool, reduced to what a loop or a snippet needs of it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import pydantic

from .._codec import Json, is_type
from .._run.outcome import Outcome
from .._run.steps import Call
from .tool import Tool


@dataclass(frozen=True, kw_only=True)
class Function:
    """`parameters` and `returns` are JSON schemas.

    `invoke` runs a call, unrecorded. `restore` gets each outcome, live or replayed, for the call's other effects. Both
    also get the SDK's context of the `run_code` call.
    """

    name: str
    description: str
    parameters: dict[str, Json]
    returns: dict[str, Json] = field(default_factory=dict)
    invoke: Callable[[Call, Any], Awaitable[Outcome]]
    restore: Callable[[Outcome, Any], Awaitable[None]] | None = None

    @classmethod
    def of(cls, tool: Tool) -> "Function":
        return cls(
            name=tool.name,
            description=tool.description,
            parameters=tool.parameters,
            returns=schema_of(tool.returns),
            invoke=lambda call, _: tool.invoke(call.args),
        )


def schema_of(returned: Any) -> dict[str, Json]:
    """The JSON schema of a type that a tool returns, or an empty one."""
    try:
        return (
            pydantic.TypeAdapter(returned).json_schema(mode="serialization")
            if returned is None or is_type(returned)
            else {}
        )
    except pydantic.PydanticUserError:
        return {}
