"""The `run_code` tool, which the model gets in place of the agent's own tools."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .._errors import ConfigError
from .._run.limits import CodeLimits
from .._run.options import RunOptions
from .._run.scope import current_call
from .._tools.function import Function
from . import stubs

_DESCRIPTION = """\
Run Python that calls the functions below. The result is the value of the last expression, with anything printed.
Do as much as you can in one program, and return only what you need to see.

- Await each function at the top level. `import asyncio` and `asyncio.gather` run calls side by side.
- A function that fails raises RuntimeError, which you can catch.
- Each program starts with no variables. It has no files, network or environment.
- It can import asyncio, collections, datetime, itertools, json, math, random, re, statistics and time.
- `yield`, `del` and your own exception classes do not work.

"""


def code_tool(
    functions: Iterable[Function], options: RunOptions, *, context_type: type | None = None, serial: bool = False
) -> Callable[..., Any]:
    """Build the `run_code` function, for an adapter to wrap with its `tool`.

    The function's docstring describes the tools to the model. Pass it on unchanged as the tool's description.

    Args:
        functions: The tools that a snippet can call.
        options: The current run's options, which hold the limits.
        context_type: The SDK's run-context class. Give it if the tools need the context of the `run_code` call.
        serial: Run the snippet's tool calls one at a time.

    Returns:
        An async function. It raises `ToolError` if the snippet fails, and `ConfigError` if it is called outside a run.
    """
    from .snippet import Snippet

    named = stubs.by_identifier(functions)
    limits = options.code_mode if isinstance(options.code_mode, CodeLimits) else CodeLimits()
    limits = replace(limits, at_once=1) if serial else limits

    async def with_context(code: str, context: Any) -> str:
        if not ((call := current_call.get()) and call.attempt and call.address.path):
            raise ConfigError("`run_code` was called outside a run. Give it to an agent as a tool.")
        return await Snippet(call.attempt, call.address.path, named, limits, context).run(code)

    async def plain(code: str) -> str:
        return await with_context(code, None)

    with_context.__annotations__["context"] = context_type
    run_code = with_context if context_type else plain
    run_code.__name__, run_code.__doc__ = "run_code", _DESCRIPTION + stubs.render(named)
    return run_code
