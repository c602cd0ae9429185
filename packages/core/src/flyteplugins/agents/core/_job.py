"""A job: a function that a worker finds by its name, and calls with stored inputs."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from ._codec import Json, NotJsonError, TooBigError, digest, dumps, serialise, to_json
from ._errors import ConfigError
from ._flyte.private import AsyncFunctionTaskTemplate
from ._tools.hints import for_pydantic, type_hints

_LARGEST_INPUTS = 2**24


class Job:
    """Raises `ConfigError` unless `target` is a module-level function, or a Flyte task of one.

    Attributes:
        name: `module:function`. For a script, the module is what importing its file would call it.
        task_name: The name under which Flyte deploys it, if it is a task.
    """

    def __init__(self, target: object) -> None:
        function: Any = target.func if isinstance(target, AsyncFunctionTaskTemplate) else target
        if not inspect.isfunction(function) or not function.__qualname__.isidentifier():
            raise ConfigError(
                f"A job is a function at the top level of a module, or a Flyte task, not {target!r}. A worker could "
                "not find a lambda, a method or a nested function by its name."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"The job `{function.__name__}` yields. Have it return its result.")
        self.function: Callable[..., Any] = function
        self.task_name: str | None = target.name if isinstance(target, AsyncFunctionTaskTemplate) else None
        modules = _module_names(function.__module__)
        self.name = f"{modules[0]}:{function.__qualname__}"
        self.aliases = {f"{module}:{function.__qualname__}" for module in modules}
        self._signature = inspect.signature(function)
        hints = type_hints(function.__name__, function)
        self._adapters = {name: self._adapter(name, hints.get(name, Any)) for name in self._signature.parameters}

    def _adapter(self, name: str, hint: Any) -> pydantic.TypeAdapter[Any]:
        parameter = self._signature.parameters[name]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise ConfigError(f"A job gets its inputs by name, so `{name}` of `{self.name}` cannot be positional.")
        try:
            return pydantic.TypeAdapter(for_pydantic(hint))
        except pydantic.PydanticUserError:
            # Such as a client with a default value. An input for it is refused, since JSON is no such object.
            return pydantic.TypeAdapter(hint, config=pydantic.ConfigDict(arbitrary_types_allowed=True))

    def to_stored(self, inputs: Mapping[str, Any]) -> tuple[Json, str]:
        """Check the inputs. Return their JSON, and a digest that leaves out what their types fill in by default."""
        if not (isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs)):
            raise ConfigError(f"A job's inputs are a dict by the names of its parameters, not {inputs!r:.200}.")
        stored, given = {}, {}
        for name, adapter in self._bind(inputs).items():
            try:
                value = adapter.validate_python(inputs[name])
                to_json(value)  # Refuses what pydantic would turn into text, or use up.
                stored[name] = adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
                given[name] = adapter.dump_python(value, exclude_unset=True, warnings=False)
                comes_back = adapter.validate_json(serialise(stored[name])[0]) == value
            except pydantic.ValidationError as error:
                raise self._unfit(name, error) from error
            except (NotJsonError, TooBigError, ValueError) as error:
                raise ConfigError(f"The input `{name}` of `{self.name}` cannot be stored as JSON ({error}).") from error
            if not comes_back:
                raise ConfigError(
                    f"The input `{name}` of `{self.name}` would not come back equal from JSON. Declare its exact type, "
                    "and leave out secrets and excluded fields: have the job look those up."
                )
        if (size := len(dumps(stored))) > _LARGEST_INPUTS:
            raise ConfigError(
                f"The inputs of `{self.name}` take {size:,} characters of JSON, and the limit is {_LARGEST_INPUTS:,}. "
                "Pass a path or an id instead."
            )
        return stored, digest(given, 20)

    def from_stored(self, stored: Json) -> dict[str, Any]:
        """The job's arguments. Raises `ConfigError` if they do not fit today's signature."""
        arguments = {}
        for name, adapter in self._bind(stored).items():
            try:
                arguments[name] = adapter.validate_json(dumps(stored[name]))
            except pydantic.ValidationError as error:
                raise self._unfit(name, error) from error
        return arguments

    def _bind(self, inputs: Mapping[str, Any]) -> dict[str, pydantic.TypeAdapter[Any]]:
        try:
            self._signature.bind(**inputs)
        except TypeError as error:
            takes = ", ".join(self._adapters) or "no inputs"
            raise ConfigError(f"These inputs do not fit `{self.name}`: {error}. It takes: {takes}.") from error
        # Any other name goes to `**keywords`, which is the last parameter.
        return {name: self._adapters.get(name) or [*self._adapters.values()][-1] for name in inputs}

    def _unfit(self, name: str, error: pydantic.ValidationError) -> ConfigError:
        problems = (f"`{'.'.join(map(str, (name, *one['loc'])))}`: {one['msg']}" for one in error.errors()[:5])
        return ConfigError(f"These inputs do not fit `{self.name}`. {'; '.join(problems)}.")


def _module_names(name: str) -> list[str]:
    """A module's name, followed by the others that its file could have if it were imported or run in another way."""
    module = sys.modules.get(name)
    if not (file := getattr(module, "__file__", None)):
        return [name]
    path = Path(file).resolve()
    path = path.parent if path.stem == "__init__" else path.with_suffix("")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    # A folder above the package may be a namespace package.
    by_path = [".".join(path.relative_to(folder).parts) for folder in (root, *root.parents)]
    if name in ("__main__", "__mp_main__"):
        name = spec.name if (spec := getattr(module, "__spec__", None)) else by_path[0]
    return [name, *by_path]
