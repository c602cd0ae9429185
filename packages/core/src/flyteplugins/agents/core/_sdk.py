"""What every adapter does the same way, given a few facts about its SDK."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from ._entrypoints import Request
from ._errors import ConfigError
from ._instrumentation import apply_call_wrapper, apply_instrumentation
from ._run.context import CONTEXT_KEYWORDS
from ._run.open_run import open_run
from ._run.run import Run
from ._tools.tool import check_names

T = TypeVar("T")
ToolT = TypeVar("ToolT")


@dataclass(frozen=True, kw_only=True)
class Sdk:
    """Opens and instruments the runs of one SDK.

    Attributes:
        name: The name under which its runs are recorded and its instrumentation is registered.
        bad_answer: The exceptions with which the SDK rejects a model's answer. After one, a retry asks again.
        no_answer: The SDK's provider errors that arise outside `Branch.turn`, such as its own timeout.
    """

    name: str
    bad_answer: tuple[type[Exception], ...] = ()
    no_answer: tuple[type[Exception], ...] = ()

    def open_run(
        self, request: Request[Any, Any], *, input: object, agent_name: str | None = None, **keywords: Any
    ) -> AbstractAsyncContextManager[Run]:
        """Start or resume the run for a call of `run_agent`.

        Args:
            request: The call.
            input: What identifies the run: the prompt and any supplied history, without timestamps or generated ids.
            agent_name: The agent's own name. The call's `name=` wins over it, and the default is "agent".
            **keywords: Others of `open_run`, such as `history_keyword`. A `context` adds to the call's own.
        """
        name = request.name or agent_name or "agent"
        context = {keyword: request.extra.get(keyword) for keyword in CONTEXT_KEYWORDS} | keywords.pop("context", {})
        return self._open(
            name=name, input=input, options=request.options, arguments=request.arguments, context=context, **keywords
        )

    def open_sub_run(
        self, parent: Run, *, name: str, input: object, **keywords: Any
    ) -> AbstractAsyncContextManager[Run]:
        """Start or resume the run of a sub-agent, from inside the tool call of `parent` that starts it."""
        return self._open(name=name, input=input, options=parent.options.for_sub_agent(), **keywords)

    def _open(self, **keywords: Any) -> AbstractAsyncContextManager[Run]:
        return open_run(sdk=self.name, bad_answer=self.bad_answer, no_answer=self.no_answer, **keywords)

    def instrument(self, options: T) -> T:
        """Return the SDK's options for a run, as changed by the registered instrumentor, if there is one."""
        return cast(T, apply_instrumentation(self.name, options))

    def wrap_call(self, start: T) -> T:
        """Return the SDK's function that starts a run, inside the registered call wrapper, if there is one."""
        return cast(T, apply_call_wrapper(self.name, start))


@dataclass(frozen=True, kw_only=True)
class ToolFactory(Generic[ToolT]):
    """Turns functions and Flyte tasks into one SDK's tools.

    Attributes:
        make: Makes the SDK's tool from a function or a task, and the keywords of `tool`. It may change that dict.
        sdk_types: The types that are the SDK's tools already.
        name_of: The name by which the model calls one of an agent's tools, or `None` if it has no such name.
    """

    make: Callable[[Callable[..., Any], dict[str, Any]], ToolT]
    sdk_types: tuple[type, ...]
    name_of: Callable[[Any], str | None]

    def tool(self, func: Callable[..., Any] | None = None, **options: Any) -> Any:
        """The body of an adapter's `tool`: returns the SDK's tool, or a decorator if `func` is left out."""
        if func is None:
            return functools.partial(self.tool, **options)
        if isinstance(func, self.sdk_types):
            raise ConfigError(f"This {type(func).__name__} is a tool already. Pass it in tools= as it is.")
        return self.make(func, options)

    def convert(self, items: Iterable[Any], *, existing: Iterable[Any] = ()) -> list[Any]:
        """Return an agent's `existing` tools unchanged, followed by `items` as the SDK's tools.

        Raises:
            ConfigError: Two of the tools have the same name.
        """
        tools = [*existing, *(item if isinstance(item, self.sdk_types) else self.make(item, {}) for item in items)]
        check_names(name for name in map(self.name_of, tools) if name)
        return tools
