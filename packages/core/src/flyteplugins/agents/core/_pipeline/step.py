"""An agent, a task or a function as a step of a pipeline."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from .._codec import Json, NotJsonError
from .._digests import Digest
from .._errors import ConfigError, ToolError
from .._run.context import CONTEXT_KEYWORDS
from .._run.options import RunOptions, split_options
from .._run.outcome import Outcome
from .._run.scope import current_call
from .._tools.generic import for_python
from .._tools.signature import ArgumentError
from .._tools.tool import Tool, can_be_repeated, function_of
from .._values.plain import is_plain
from .._values.shape import holds_iterator, whole_shape
from .change import TEMP, State, copied, lasting
from .nodes import Node
from .target import Target
from .values import as_text

_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w:.-]*)(\??)\}")
_WHOLE_STATE = "state"


class StepDeniedError(ToolError):
    """A step needed approval, and did not get it."""


def inherited_options(options: RunOptions) -> RunOptions:
    """The options that a pipeline or a fan-out passes on to its steps, besides those that every nested run inherits."""
    return options._only("on_drift", "durable")


class Step(Node):
    """A node that runs an agent, a task or a function, and whose result is recorded.

    Attributes:
        needs: The state keys that must exist when it runs.
        key: The state key for its result, or `None` if the result is a dict of changes.
        returns: The declared type of its result.
        tool: The task or the function, or `None` for an agent.
    """

    returns: Any
    tool: Tool | None = None

    def __init__(
        self, name: str, prompt: str | None, key: str | None, needs: set[str], may_read: set[str] | None
    ) -> None:
        fields = [found.groups() for found in _FIELD.finditer(prompt or "") if found[1]]
        self.needs = needs | {field for field, optional in fields if not optional}
        self.key = key
        self._prompt = prompt
        reads = None if may_read is None else {*self.needs, *may_read, *(field for field, _ in fields)}
        super().__init__(name, reads, None if key is None else [key])

    def _rendered(self, state: State) -> str:
        def filled(found: re.Match[str]) -> str:
            if not found[1]:
                return found[0][0]
            return as_text(state.get(found[1], ""))

        return _FIELD.sub(filled, self._prompt or "")

    def inputs(self, state: State) -> dict[str, Any]:
        if missing := sorted(self.needs - state.keys()):
            raise ConfigError(f"The step `{self.__name__}` reads {missing[0]!r}, which is not in the state.")
        return {key: value for key, value in state.items() if self.reads is None or key in self.reads}

    @property
    def is_repeatable(self) -> bool:
        return self.tool is None or can_be_repeated(self.tool)

    def check_repeatable(self) -> None:
        if not self.is_repeatable:
            raise ConfigError(
                f"The step `{self.__name__}` writes a temp: key, so each retry would run it again, but it needs "
                "approval or is not retry-safe. Have it write a key that is stored."
            )

    async def execute(self, state: State, message: str | None) -> object:
        """Do the step's work, and return its result. Raises `StepDeniedError` if the step was not approved."""
        raise NotImplementedError


class AgentStep(Step):
    def __init__(
        self, run_agent: Callable[..., Awaitable[Any]], prompt: str | None, key: str, keywords: dict[str, Any]
    ) -> None:
        if "run_id" in keywords:
            raise ConfigError("A step cannot have a run id of its own. Pass run_id= to the pipeline's `run`.")
        super().__init__(keywords.get("name") or key, prompt, key, set(), set())
        self.returns = keywords.get("output_type") or getattr(keywords.get("agent"), "output_type", None)
        self._run_agent = run_agent
        self._keywords = keywords

    def target(self) -> Target:
        return Target.of(None, context={keyword: self._keywords.get(keyword) for keyword in CONTEXT_KEYWORDS})

    def configuration(self, digest_of: Digest) -> str:
        agent = self._keywords.get("agent")
        attributes = [getattr(agent, name, None) for name in ("model", "instructions", "instruction")]
        texts = [text for text in attributes if isinstance(text, str)]
        ignored = ("budget", "folder", "labels", "on_wait")  # These may change between attempts without drift.
        keywords = {name: value for name, value in self._keywords.items() if name not in ignored}
        return digest_of({**keywords, "agent": texts, "prompt": self._prompt})

    async def execute(self, state: State, message: str | None) -> object:
        if (prompt := message if self._prompt is None else self._rendered(state)) is None:
            raise ConfigError(f"The step `{self.__name__}` has no prompt, and the pipeline was given no message.")
        options, keywords = split_options(self._keywords)
        if call := current_call.get():
            options = options.with_defaults(inherited_options(call.options))
        return await self._run_agent(prompt, **keywords, **options._as_keywords())


class FunctionStep(Step):
    tool: Tool

    def __init__(self, tool: Tool, prompt: str | None, key: str | None, keywords: dict[str, Any]) -> None:
        names = list(tool.parameters["properties"])
        self._takes_any_key = bool(tool.parameters.get("additionalProperties"))
        if not self._takes_any_key and (unknown := sorted(keywords.keys() - set(names))):
            raise ConfigError(f"`{tool.name}` has no parameter `{unknown[0]}`. Tool options go to core's `tool`.")
        if prompt is not None and not names:
            raise ConfigError(f"`{tool.name}` has no parameter to take the prompt.")
        self._prompt_parameter = names[0] if prompt is not None else None
        self._from_state = set(names) - keywords.keys() - {self._prompt_parameter}
        needs = self._from_state & set(tool.parameters.get("required", ())) - {_WHOLE_STATE}
        super().__init__(
            tool.name,
            prompt,
            key,
            needs,
            None if self._takes_any_key or _WHOLE_STATE in self._from_state else self._from_state,
        )
        self.tool, self.returns, self._keywords = for_python(tool), tool.returns, keywords
        if key and key.startswith(TEMP):
            self.check_repeatable()

    def target(self) -> Target:
        return Target.of(function_of(self.tool), arguments=[self._keywords, self.tool._params])

    def configuration(self, digest_of: Digest) -> str:
        return digest_of({**self._keywords, "$prompt": self._prompt})

    async def execute(self, state: State, message: str | None) -> object:
        args = {key: value for key, value in state.items() if self._takes_any_key or key in self._from_state}
        if _WHOLE_STATE in self._from_state:  # A task's inputs are stored.
            args[_WHOLE_STATE] = lasting(state) if self.tool.task else dict(state)
        if self._prompt_parameter:
            args[self._prompt_parameter] = self._rendered(state)
        outcome = await _invoke(self.tool, _with_json_fallback(self.tool, copied(args) | self._keywords))
        if outcome.failed:
            raise StepDeniedError(outcome.text)
        return outcome._as_python(Any)


def _with_json_fallback(tool: Tool, args: dict[str, Any]) -> dict[str, Any]:
    """A parameter that refuses an object gets its JSON, as when it asks for a dict and the state has a model."""
    if is_plain(args) or holds_iterator(args):  # Validating an iterator may consume it.
        return args
    try:
        tool._signature.bind(args)
    except ArgumentError as error:
        with contextlib.suppress(NotJsonError):
            return args | {name: whole_shape(args[name]) for name in error.parameters & args.keys()}
    return args


async def _invoke(tool: Tool, args: Json) -> Outcome:
    """Run a tool that no model asked for: its exception is raised and not recorded, so a retry runs it again."""

    async def fail(error: Exception) -> NoReturn:
        raise error

    return await tool.invoke(args, on_error=fail)
