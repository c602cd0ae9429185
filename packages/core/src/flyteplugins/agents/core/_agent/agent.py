"""`Agent`, with the constructor and the methods of Flyte's."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, cast

from .._entrypoints import Entrypoints, Request
from .._errors import ConfigError
from .._flyte.sync import run_coro_sync
from .._instrumentation import apply_instrumentation
from .._keywords import AgentKeywords
from .._run.limits import CodeLimits
from .._run.options import ApprovalCallback
from .._tools.function import Function
from .._tools.tool import Tool, check_names
from .._usage import RunResult
from . import llm, tools
from .loop import Input, OutOfTurnsError, run_loop

if TYPE_CHECKING:
    from flyte.ai.agents import AgentResult, AgentTool, LLMCallable, MCPServerSpec, MemoryStore

P = ParamSpec("P")
R = TypeVar("R")
EarlierMessages: TypeAlias = "list[dict[str, Any]] | MemoryStore | None"


class Blocking(Generic[P, R]):
    """A call that blocks, with `.aio` for async code. Flyte's own form of this would run on its one background loop."""

    def __init__(self, aio: Callable[P, Awaitable[R]]) -> None:
        self.aio = aio
        self.__doc__ = aio.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        async def call() -> R:
            return await self.aio(*args, **kwargs)

        return run_coro_sync(call())


class RunMethod(Protocol):
    """The type of `Agent.run`."""

    def __call__(
        self, message: Input, memory: EarlierMessages = None, **keywords: Unpack[AgentKeywords]
    ) -> "AgentResult":
        """Answer a message durably, and block until the answer is there."""

    async def aio(
        self, message: Input, memory: EarlierMessages = None, **keywords: Unpack[AgentKeywords]
    ) -> "AgentResult":
        """Answer a message durably, from async code."""


@dataclass(kw_only=True)
class Agent:
    """A tool-calling agent that needs no SDK. It stands in for `flyte.ai.agents.Agent`, and is durable.

    Attributes:
        model: Whatever `call_llm` takes: by default, a LiteLLM model name.
        tools: Anything callable, or Flyte's `AgentTool`. A mapping names them.
        skills: Texts, or files of text, to add to the instructions.
        approval_callback: By default, a person is asked.
    """

    name: str = "flyte-agent"
    instructions: str = "You are a helpful assistant."
    model: str = "claude-haiku-4-5"
    tools: Sequence[Any] | Mapping[str, Any] = ()
    mcp_servers: "Sequence[MCPServerSpec]" = ()
    skills: Sequence[str | Path] = ()
    max_turns: int = 25
    call_llm: "LLMCallable" = field(default=llm.call_litellm)
    approval_callback: ApprovalCallback | None = None
    parallel_tool_calls: bool = True
    code_mode: bool | CodeLimits = False

    def __post_init__(self) -> None:
        if type(self.max_turns) is not int or self.max_turns < 1:
            raise ConfigError(f"max_turns= takes a whole number from 1, not {self.max_turns!r}.")
        if isinstance(self.skills, str | Path):
            raise ConfigError("skills= takes a list of texts and paths. Write skills=[...].")
        self._tools: list[Tool] = []
        named = self.tools.items() if isinstance(self.tools, Mapping) else ((None, item) for item in self.tools)
        for name, item in named:
            self._add(item, name)

    @property
    def system_prompt(self) -> str:
        try:
            skills = [skill.read_text("utf-8-sig") if isinstance(skill, Path) else skill for skill in self.skills]
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"A skill of the agent {self.name!r} cannot be read as UTF-8 text: {error}") from error
        return "\n\n".join([self.instructions, *skills])

    def add_tool(self, obj: Any, *, name: str | None = None) -> "AgentTool":
        """Give the agent another tool, for the runs that start from now on."""
        return tools.as_agent_tool(self._add(obj, name))

    def _add(self, item: Any, name: str | None) -> Tool:
        made = tools.adopt(item, name, self.call_llm, self.model)
        check_names(tool.name for tool in (*self._tools, made))
        self._tools = [*self._tools, made]
        return made

    def tool_descriptions(self) -> list[dict[str, str]]:
        """Each tool's `name`, `signature` and `description`. An MCP server's are known only within a run."""
        return [tools.described(Function.of(tool)) for tool in self._tools]

    @property
    def run(self) -> RunMethod:
        """`run(message, memory=None, **keywords)`, or `await run.aio(...)`."""
        return cast(RunMethod, Blocking(self._run))

    async def _run(
        self, message: Input, memory: EarlierMessages = None, **keywords: Unpack[AgentKeywords]
    ) -> "AgentResult":
        """Answer a message, durably. A provider's error is raised, so that the task retries.

        Args:
            message: Text, or a list of content parts.
            memory: The earlier messages, or a `MemoryStore`, to which the new ones are added. You save it.
            keywords: Those of `run_agent`, such as `run_id`, `memory_key` and `tool_context`.
        """
        from flyte.ai.agents import AgentResult, MemoryStore

        store = memory if isinstance(memory, MemoryStore) else None
        try:
            result = await entrypoints.run_agent_result(message, agent=self, memory=memory, **keywords)
        except OutOfTurnsError as error:
            return AgentResult(error=str(error), attempts=error.turns, memory=store)
        return dataclasses.replace(result.native, memory=store)  # type: ignore[no-any-return]


async def _run(request: Request[Input, Agent]) -> RunResult[Any]:
    request.check_extra(["memory"])
    request.check_one_history("memory")
    if not isinstance(request.input, str | list):
        raise ConfigError(f"The message is text or a list of content parts, not a {type(request.input).__name__}.")
    return await run_loop(request, apply_instrumentation(tools.SDK, _agent(request)))


def _agent(request: Request[Input, Agent]) -> Agent:
    if not isinstance(request.agent, Agent | None):
        raise ConfigError(f"agent= takes a `flyteplugins.agents.core.Agent`, not a {type(request.agent).__name__}.")
    given = {key: getattr(request, key) for key in ("model", "instructions", "max_turns")}
    base = request.agent or Agent(name="agent")
    agent = dataclasses.replace(base, tools=(), **{key: value for key, value in given.items() if value is not None})
    agent._tools = base._tools
    for item in request.tools:
        agent._add(item, None)
    return agent


entrypoints = Entrypoints(_run)
