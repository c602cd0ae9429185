"""What the conformance suite needs to know about one SDK."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

Keywords: TypeAlias = dict[str, Any]


class Driver(ABC):
    """Builds things in one SDK's own way. Its methods run with the SDK's usual variables set to the scripted provider.

    A subclass takes no arguments and stands at the top level of its file, so that another process can load it.
    """

    adapter: ClassVar[ModuleType]
    instrumentation_name: ClassVar[str]
    model_names: ClassVar[tuple[str, str]]
    """Two models of the SDK's provider."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Scenarios that this adapter fails, by test name, each with the reason. One that starts to pass is a failure."""

    def built(self, model: str) -> Keywords:
        """The keywords that have the adapter build an agent on a model, with the SDK's own retries off."""
        return {"model": model}

    @abstractmethod
    def prebuilt(self, *, name: str, instructions: str, tools: Sequence[Any]) -> Keywords:
        """The keywords that run an agent built with the SDK, on a model object. `tools` are the SDK's own type."""

    @abstractmethod
    def native_tool(self, func: Callable[..., Any]) -> Any:
        """A tool made with the SDK alone."""

    @abstractmethod
    def model_error(self, text: str) -> Exception:
        """The exception with which a tool tells this SDK's model what went wrong."""

    def comparable(self, body: dict[str, Any]) -> object:
        """A request's body, less whatever differs between two equal uncrashed runs."""
        return body
