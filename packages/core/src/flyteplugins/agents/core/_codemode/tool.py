"""The one tool that stands for the others."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .._errors import ConfigError
from .._run.limits import CodeLimits
from .._run.options import RunOptions
from .._run.scope import current_call
from .._tools.function import Function
from . import stubs

_ABOUT = """\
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
    """The function `run_code`, for an adapter's `tool`. Its docstring is its description, to be used as it is.

    Args:
        functions: What a snippet can call.
        options: The run's.
        context_type: The SDK's run-context class, if the functions need the context of the `run_code` call.
        serial: Run one call at a time.
    """
    from .snippet import Snippet

    named = stubs.by_identifier(functions)
    limits = options.code_mode if isinstance(options.code_mode, CodeLimits) else CodeLimits()
    limits = replace(limits, at_once=1) if serial else limits

    async def with_context(code: str, context: Any) -> str:
        if not ((call := current_call.get()) and call.attempt and call.address.path):
            raise ConfigError("`run_code` works only as a tool call of a run.")
        return await Snippet(call.attempt, call.address.path, named, limits, context).run(code)

    async def plain(code: str) -> str:
        return await with_context(code, None)

    with_context.__annotations__["context"] = context_type
    run_code = with_context if context_type else plain
    run_code.__name__, run_code.__doc__ = "run_code", _ABOUT + stubs.render(named)
    return run_code
