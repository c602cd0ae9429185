"""Tool parameters that are hidden from the model, because the developer or the run supplies them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
import pydantic_core

from .._errors import ConfigError
from .markers import PARAM, Marker

_ALLOW_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Hidden:
    """A parameter that is marked `Param` or `Context`. `tool` is the name of the tool that has it."""

    tool: str
    name: str
    marker: Marker
    default: Any
    adapter: pydantic.TypeAdapter[tuple[Any]]

    @classmethod
    def of(cls, tool: str, name: str, marker: Marker, hint: Any, default: Any) -> "Hidden":
        try:
            # Wrapped in a tuple, because pydantic refuses `config=` for a model or a dataclass.
            adapter = pydantic.TypeAdapter[Any](tuple[hint], config=_ALLOW_ANY_CLASS)
        except (pydantic.PydanticUserError, pydantic_core.SchemaError):  # Such as a protocol: accept any value.
            adapter = pydantic.TypeAdapter(tuple[Any])
        return cls(tool, name, marker, default, adapter)

    def value(self, given: Mapping[str, Any]) -> Any:
        """Return this parameter's validated value from `given`. Raises `ConfigError` if it is missing or invalid."""
        source = "tool(..., params=)" if self.marker is PARAM else "tool_context="
        if self.name not in given:
            if self.default is inspect.Parameter.empty:
                raise ConfigError(f"The tool `{self.tool}` needs `{self.name}`. Give it in {source}.")
            return self.default
        try:
            return self.adapter.validate_python((given[self.name],))[0]
        except pydantic.ValidationError as error:  # Its message is not used, since it may quote a secret.
            problems = "; ".join(problem["msg"] for problem in error.errors())
            raise ConfigError(f"`{self.name}` in {source} does not fit the tool `{self.tool}`: {problems}.") from None
