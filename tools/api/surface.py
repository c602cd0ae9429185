"""Print, as JSON, the parts of a package's API that only importing it shows: entry points' keywords, and commands.

This file runs as a script with one source tree on its path, which may be an old release. It uses only public names.
"""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
import tomllib
import typing
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

from flyteplugins.agents import core
from flyteplugins.agents.core.adapter import RunOptions

Surface = dict[str, dict[str, bool]]
"""For each function or command, what a caller can pass to it, and whether the caller must."""

_RUNNERS = ("run_agent", "run_agent_sync", "run_agent_result", "stream_agent")


def declared_keywords(function: Callable[..., Any]) -> dict[str, bool]:
    """The keywords in a function's signature and its overloads, with `**keywords: Unpack[...]` expanded."""
    overloads = typing.get_overloads(function) if inspect.isfunction(function) else []
    variants = [dict(_parameters(variant)) for variant in (function, *overloads)]
    return {name: all(variant.get(name) for variant in variants) for variant in variants for name in variant}


def _parameters(function: Callable[..., Any]) -> Iterator[tuple[str, bool]]:
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield parameter.name, parameter.default is parameter.empty
        elif parameter.kind is parameter.VAR_KEYWORD:
            hint = parameter.annotation
            if isinstance(hint, str):
                hint = eval(hint, vars(sys.modules[function.__module__]))
            if typing.get_origin(hint) is typing.Unpack:
                (keywords,) = typing.get_args(hint)
                keywords = typing.get_origin(keywords) or keywords
                yield from ((name, name in keywords.__required_keys__) for name in keywords.__annotations__)


def sdk_keywords(runner: Callable[..., Any]) -> list[str]:
    """The keywords that an entry point passes on to its SDK. Its error for an unknown keyword ends with them."""
    try:
        _call(runner, "Hello.", no_such_keyword=None)
    except TypeError as error:
        return re.findall(r"\w+", str(error).partition(": ")[2].rpartition(": ")[2])
    raise RuntimeError(f"{runner.__name__} accepts any keyword.")


def accepted_options(function: Callable[..., Any]) -> Iterator[str]:
    """The options that a function accepts, found by calling it with each. It may take them as a plain `**options`."""
    defaults = {field.name: getattr(RunOptions(), field.name) for field in dataclasses.fields(RunOptions)}
    for name, value in (defaults | dict.fromkeys(["name", "state", "ui"])).items():
        with contextlib.suppress(TypeError, core.ConfigError):
            _call(function, **{name: value})
            yield name


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
    async def finish(started: Any) -> None:
        if isinstance(started, AsyncIterator):
            async for _ in started:
                pass
        elif inspect.isawaitable(started):
            await started

    asyncio.run(finish(function(*arguments, **keywords)))


def _nothing() -> None:
    """The target of an empty fan-out."""


def _keywords(package: str) -> Iterator[tuple[str, dict[str, bool]]]:
    module_name = "core.native" if package == "core" else package
    module = importlib.import_module(f"flyteplugins.agents.{module_name}")
    found = {
        f"{module_name}.{name}": (runner, sdk_keywords(runner))
        for name in _RUNNERS
        if (runner := getattr(module, name, None))
    }
    if durability := getattr(module, "FlyteDurability", None):
        found[f"{package}.FlyteDurability"] = durability, list(accepted_options(durability))
    if package == "core":
        empty_fan_out, pipeline = functools.partial(core.fan_out, _nothing, []), core.S.identity()
        found["core.fan_out"] = core.fan_out, list(accepted_options(empty_fan_out))
        found["core.STransform.run"] = pipeline.run, list(accepted_options(pipeline.run))
        found["core.STransform.stream"] = pipeline.stream, list(accepted_options(pipeline.stream))
    for name, (function, passed_on) in found.items():
        keywords = dict.fromkeys(passed_on, False) | declared_keywords(function)
        yield name, {f"the keyword {keyword}=": required for keyword, required in keywords.items()}


def _commands(name: str, command: Any) -> Iterator[tuple[str, dict[str, bool]]]:
    """A click command, and those under it. An argument is known by its position, and an option by each spelling."""
    takes = {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        else:
            value = "" if parameter.is_flag or parameter.count else " VALUE"
            spellings = [f"the flag {flag}{value}" for flag in (*parameter.opts, *parameter.secondary_opts)]
        for spelling in spellings:
            takes[spelling] = parameter.required and spelling == spellings[0]
            takes |= {f"{choice!r} for {spelling}": False for choice in getattr(parameter.type, "choices", ())}
            if parameter.multiple or parameter.nargs == -1:
                takes[f"several values for {spelling}"] = False
    yield name, takes
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {child_name}", child)


def read(tree: Path, package: str) -> Surface:
    for name in {"core", package}:
        if not Path(inspect.getfile(importlib.import_module(f"flyteplugins.agents.{name}"))).is_relative_to(tree):
            raise RuntimeError(f"flyteplugins.agents.{name} was not imported from {tree}.")
    surface = dict(_keywords(package))
    project = tomllib.loads((tree / "packages" / package / "pyproject.toml").read_text())["project"]
    for name, target in project.get("entry-points", {}).get("flyte.plugins.cli.commands", {}).items():
        surface.update(_commands(f"flyte {name}", pkgutil.resolve_name(target)))
    return surface


if __name__ == "__main__":
    print(json.dumps(read(Path(sys.argv[1]), sys.argv[2])))
