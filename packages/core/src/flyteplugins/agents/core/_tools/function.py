"""A common form for every kind of tool, as the native agent's loop and code mode need it."""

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
    """A tool that the native agent or a code-mode snippet can call.

    Attributes:
        name: The tool's name.
        description: What the model is told about it.
        parameters: The JSON schema of its arguments.
        returns: The JSON schema of its result, which is empty if that is unknown.
        invoke: Executes a call, without recording it. It also gets the SDK's context of the `run_code` call.
        restore: Applies a call's other effects, such as changes to the SDK's state. It gets each outcome, whether live
            or replayed, and the same context.
    """

    name: str
    description: str
    parameters: dict[str, Json]
    returns: dict[str, Json] = field(default_factory=dict)
    invoke: Callable[[Call, Any], Awaitable[Outcome]]
    restore: Callable[[Outcome, Any], Awaitable[None]] | None = None

    @classmethod
    def of(cls, tool: Tool) -> "Function":
        """Describe one of our own tools as a `Function`."""
        return cls(
            name=tool.name,
            description=tool.description,
            parameters=tool.parameters,
            returns=schema_of(tool.returns),
            invoke=lambda call, _: tool.invoke(call.args),
        )


def schema_of(returned: Any) -> dict[str, Json]:
    """Return the JSON schema of the return type `returned`, or an empty dict if it has no schema."""
    try:
        return (
            pydantic.TypeAdapter(returned).json_schema(mode="serialization")
            if returned is None or is_type(returned)
            else {}
        )
    except pydantic.PydanticUserError:
        return {}
