"""Give our options to a tool that we do not make: one of the CLI's own, or an MCP server's."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import ConfigError, Task
from flyteplugins.agents.core.adapter import Json, Outcome, RunOptions, Tool, check_names

from . import _cli, _codec
from ._calls import Execute

_NAME = re.compile(r"(?!mcp__)[A-Za-z]\w*|mcp__[\w-]+?__[\w-]+")
_LONGEST_NAME = 64  # Core's limit for the name of a tool.


@dataclass(frozen=True)
class Builtin:
    """A built-in or MCP tool with our options. Make one with `builtin`."""

    name: str
    requires_approval: bool | Callable[[dict[str, Any]], bool | Awaitable[bool]]
    retry_safe: bool

    @property
    def is_mcp(self) -> bool:
        return self.name.startswith("mcp__")

    def check(self, options: RunOptions) -> None:
        """Tell the current run of this tool's options."""
        self._tool().check(options)

    async def needs_approval(self, args: Json) -> bool:
        return await self._tool().needs_approval(args)

    async def run(self, args: Json, execute: Execute) -> Outcome:
        """Return the outcome of `execute`, unless the call is denied or an operator has given its result."""
        ends: list[Outcome | Exception | None] = []

        async def run_if_unsafe() -> None:
            # Core suspends no run while the body of an unsafe tool is running. Any other call may wait for a person.
            try:
                ends.append(None if self.retry_safe else await execute())
            except Exception as error:  # noqa: BLE001 - raised below, since core would show it to the model
                ends.append(error)

        outcome = await self._tool(run_if_unsafe).invoke(args)
        if not ends:
            extra = {"is_error": True, "refused": True} if outcome.failed else {}
            return Outcome(value=outcome.text, failed=outcome.failed, extra=extra | {"move": {}})
        if isinstance(ends[0], Exception):
            raise ends[0]
        return ends[0] or await execute()

    def _tool(self, body: Callable[[], Awaitable[None]] | None = None) -> Tool:
        async def call(task: Task) -> None:
            if body:
                await body()

        name = self.name if len(self.name) <= _LONGEST_NAME else self.name.split("__", 2)[-1][:_LONGEST_NAME]
        return Tool(call, name=name, requires_approval=self.requires_approval, retry_safe=self.retry_safe)


def builtin(
    name: str,
    *,
    requires_approval: bool | Callable[[dict[str, Any]], bool | Awaitable[bool]] = False,
    retry_safe: bool = True,
) -> Builtin:
    """Give one of the CLI's own tools, or a tool of an MCP server, our options. Pass the result in `tools=`.

    Args:
        name: The name that the CLI has for the tool, such as "Bash" or "mcp__github__merge".
        requires_approval: `True` to ask before every call, or a function that gets the dict of arguments. A call skips
            approval only if that function returns `False`.
        retry_safe: `False` if an interrupted call must not run again until an operator has resolved it.

    Raises:
        ConfigError: `name` is not the name of one tool, or an option has the wrong type.

    Example:
        ```python
        shell = builtin("Bash", requires_approval=lambda args: "deploy" in args["command"], retry_safe=False)
        ```
    """
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f'builtin() takes the name of one tool, such as "Bash" or "mcp__github__merge", not {name!r}. '
            "To pick out some of its calls, pass a function as requires_approval=."
        )
    if name.startswith(_codec.wire_name("")):
        raise ConfigError(f"`{name}` is a tool from tools=. Give it these options with tool(...).")
    made = Builtin(_cli.CURRENT_NAMES.get(name, name), requires_approval, retry_safe)
    made._tool()  # Checks the options.
    return made


def add_to(options: ClaudeAgentOptions, given: Iterable[Builtin]) -> tuple[ClaudeAgentOptions, dict[str, Builtin]]:
    """Return options that offer the `given` tools, and by name those tools and any others in the options' own list."""
    own: list[Any] = options.tools if isinstance(options.tools, list) else []
    given = list(given)
    builtins = [*given, *(item for item in own if isinstance(item, Builtin))]
    check_names(one.name for one in builtins)
    if not builtins:
        return options, {}
    if isinstance(options.tools, list):
        names = [*(item for item in own if isinstance(item, str)), *(one.name for one in builtins if not one.is_mcp)]
        options = replace(options, tools=list(dict.fromkeys(names)))
    # A rule such as `Bash(git status)` limits the tool, and must not be widened.
    ruled = {rule.partition("(")[0] for rule in options.allowed_tools}
    allowed = [] if options.can_use_tool else [one.name for one in given if one.name not in ruled]
    return replace(options, allowed_tools=[*options.allowed_tools, *allowed]), {one.name: one for one in builtins}


def check_offered(builtins: Mapping[str, Builtin], start: Json, options: ClaudeAgentOptions) -> None:
    """Refuse a name that the CLI's first message does not list, since a misspelt one would guard nothing."""
    offered = {_cli.CURRENT_NAMES.get(name, name) for name in start["tools"]}
    absent = [
        re.sub(r"[^\w-]", "_", one["name"]) for one in start.get("mcp_servers", ()) if one["status"] != "connected"
    ]
    for name in builtins.keys() - offered - set(options.disallowed_tools):
        if not any(name.startswith(f"mcp__{server}__") for server in absent):
            raise ConfigError(f"builtin({name!r}) names no tool of this agent. It has: {', '.join(sorted(offered))}.")
