"""Parameters that the developer or the run supplies."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic
import pydantic_core

from .._errors import ConfigError
from .markers import PARAM, Marker

_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Hidden:
    """A `Param` or `Context` parameter of `tool`."""

    tool: str
    name: str
    marker: Marker
    default: Any
    adapter: pydantic.TypeAdapter[tuple[Any]]

    @classmethod
    def of(cls, tool: str, name: str, marker: Marker, hint: Any, default: Any) -> "Hidden":
        try:
            # In a tuple, because a model or a dataclass takes no config from outside.
            adapter = pydantic.TypeAdapter[Any](tuple[hint], config=_ANY_CLASS)
        except (pydantic.PydanticUserError, pydantic_core.SchemaError):  # A protocol, say, cannot be checked.
            adapter = pydantic.TypeAdapter(tuple[Any])
        return cls(tool, name, marker, default, adapter)

    def value(self, given: Mapping[str, Any]) -> Any:
        source = "tool(..., params=)" if self.marker is PARAM else "tool_context="
        if self.name not in given:
            if self.default is inspect.Parameter.empty:
                raise ConfigError(f"The tool `{self.tool}` needs `{self.name}`. Give it in {source}.")
            return self.default
        try:
            return self.adapter.validate_python((given[self.name],))[0]
        except pydantic.ValidationError as error:  # Its text would quote the value, which may be a secret.
            problems = "; ".join(problem["msg"] for problem in error.errors())
            raise ConfigError(f"`{self.name}` in {source} does not fit the tool `{self.tool}`: {problems}.") from None
