"""Builds a tool's JSON schema from its signature, and validates the model's arguments against it."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import docstring_parser
import pydantic
from docstring_parser import DocstringStyle
from pydantic.json_schema import GenerateJsonSchema

from .._codec import Json, dumps
from .._errors import ConfigError, ToolError
from .hidden import Hidden
from .hints import declaration, for_pydantic, is_one_of, members, runtime_parameters, type_hints, unmarked
from .markers import INPUT, Task

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

_STYLES: dict[bool | str, DocstringStyle] = {
    "google": DocstringStyle.GOOGLE,
    "numpy": DocstringStyle.NUMPYDOC,
    "sphinx": DocstringStyle.REST,
}


class ArgumentError(ToolError):
    """The model's arguments do not fit the tool. `parameters` names those at fault, where that is known."""

    parameters: frozenset[str] = frozenset()


class Signature:
    """A tool's parameters, sorted by who supplies them.

    Args:
        name: The tool's name.
        func: The tool's function.
        context_types: The SDK's run-context classes. The adapter fills a parameter that has one of these types.
        style: The docstring's style, `True` to detect it, or `False` to ignore the docstring.

    Attributes:
        schema: The JSON schema of the parameters that the model supplies.
        hidden: The `Param` and `Context` parameters.
        is_open: Whether the tool takes a `Task`, and so accepts arguments that it does not declare.
    """

    def __init__(self, name: str, func: Callable[..., Any], context_types: tuple[type, ...], style: bool | str) -> None:
        self._name = name
        hints = type_hints(name, func)
        doc = docstring_parser.parse(docstring(func) if style else "", _STYLES.get(style, DocstringStyle.AUTO))
        self.description = (doc.description or "").strip()
        self.returns = for_pydantic(hints.get("return", Any))
        self.context_parameters: list[str] = []
        self.hidden: list[Hidden] = []
        runtime = runtime_parameters(hints)
        self.is_open = Task in runtime.values()

        descriptions = {param.arg_name: param.description for param in doc.params}
        fields: dict[str, Any] = {}
        for parameter in _parameters(name, func):
            key, (hint, markers) = parameter.name, unmarked(hints.get(parameter.name, Any))
            if len(markers) + (key in runtime) > 1:
                raise ConfigError(f"The parameter `{key}` of the tool `{name}` has two sources. Keep one marker.")
            hint, default = for_pydantic(hint), parameter.default
            if default is parameter.empty and type(None) in members(hint):
                default = None
            elif type(default) is int and float in members(hint) and int not in members(hint):
                default = float(default)  # Flyte refuses `2` for a float.
            if hiding_markers := markers - {INPUT}:
                self.hidden.append(Hidden.of(name, key, hiding_markers.pop(), hint, default))
            elif is_one_of(hint, context_types):
                self.context_parameters.append(key)
            elif key not in runtime:
                # The real name is only an alias, because pydantic reserves some field names.
                fields[f"p{len(fields)}"] = _field(key, hint, default, descriptions.get(key))
        try:
            config = pydantic.ConfigDict(extra="allow" if self.is_open else "forbid")
            self._model: type[pydantic.BaseModel] = pydantic.create_model(name, __config__=config, **fields)
            self.schema: dict[str, Json] = self._model.model_json_schema(schema_generator=_SchemaWithoutTitles)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            raise ConfigError(
                f"The tool `{name}` has a parameter that a model cannot supply as JSON. Give it a JSON-like type, "
                "a dataclass or a pydantic model. If it is an SDK's context, use the tool() of that SDK's adapter. "
                f"({str(error).splitlines()[0]})"
            ) from error
        self.schema.pop("title", None)

    def bind(self, args: Json) -> dict[str, Any]:
        """Validate the model's arguments, and return them as the function's keywords. Raises `ArgumentError`."""
        values = vars(self.validate(args))
        return {str(field.alias): values[key] for key, field in self._model.model_fields.items()}

    def validate(self, args: Json) -> pydantic.BaseModel:
        """As `bind`, but return a model whose fields have the parameters' names as their aliases."""
        if not isinstance(args, Mapping):
            raise ArgumentError(f"Invalid arguments for `{self._name}`: send one JSON object.")
        fields = self._model.model_fields
        defaulted = {field.alias for field in fields.values() if not field.is_required()}
        # With a strict schema the model cannot omit an argument, so it sends null to mean the default.
        given = {key: value for key, value in args.items() if value is not None or key not in defaulted}
        try:
            return self._validate(given)
        except pydantic.ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            refusal = ArgumentError(f"Invalid arguments for `{self._name}`: {problems}.")
            refusal.parameters = frozenset(str(e["loc"][0]) for e in error.errors() if e["loc"])
            raise refusal from None
        except (AttributeError, LookupError, TypeError) as error:  # From a validator, such as that of Flyte's `File`.
            raise ArgumentError(f"Invalid arguments for `{self._name}`: follow the schema. ({error!r})") from None

    def _validate(self, given: dict[str, Json]) -> pydantic.BaseModel:
        try:
            return self._parse(given)
        except pydantic.ValidationError as error:
            nulls = [e["loc"] for e in error.errors() if e["input"] is None and len(e["loc"]) > 1]
            if not nulls:
                raise
        given = copy.deepcopy(given)
        for location in nulls:
            _drop_null(given, location)
        return self._parse(given)

    def _parse(self, given: dict[str, Json]) -> pydantic.BaseModel:
        try:
            return self._model.model_validate(given)
        except pydantic.ValidationError:
            # A strict pydantic model accepts text for a date only when it parses JSON.
            with contextlib.suppress(TypeError, ValueError):
                return self._model.model_validate_json(dumps(given))
            raise


def _drop_null(value: Json, location: tuple[int | str, ...]) -> None:
    """Remove a nested null that failed validation, so that the field's default applies, if it has one."""
    for part in location[:-1]:
        # pydantic's error location also has the names of union members. Skip those.
        if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
            value = value[part]  # type: ignore[index]
    if isinstance(value, dict) and value.get(location[-1], ...) is None:
        del value[location[-1]]


def _parameters(name: str, func: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(func).parameters.values()
    except ValueError as error:
        raise ConfigError(f"The tool `{name}` has no signature to read. Wrap it in a function of your own.") from error
    if only := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]:
        raise ConfigError(f"The tool `{name}` has the positional-only parameter `{only[0]}`. Remove the `/`.")
    fixed = func.keywords if isinstance(func, functools.partial) else {}
    return [p for p in parameters if p.kind not in _VARIADIC and p.name not in fixed]


def _field(name: str, hint: Any, default: Any, description: str | None) -> tuple[Any, Any]:
    if description:
        hint = Annotated[hint, pydantic.Field(description=description)]
    return Annotated[hint, pydantic.Field(alias=name)], ... if default is inspect.Parameter.empty else default


def docstring(func: Callable[..., Any]) -> str:
    """Return a callable's docstring. For a callable object, prefer that of `__call__` to that of its class."""
    own = None if isinstance(func, functools.partial) else func.__doc__
    declared = declaration(func).__doc__
    is_object = not inspect.isroutine(func) and "__doc__" not in getattr(func, "__dict__", {})
    return inspect.cleandoc(((declared or own) if is_object else (own or declared)) or "")


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
