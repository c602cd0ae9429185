"""A Flyte task's inputs as a model gives them: their schema, and their conversion to the declared types."""

import dataclasses
import typing
from typing import Any

import pydantic

from .child import FunctionTask
from .hints import runtime_parameters, unmarked
from .markers import INPUT


def coerce_tool_args(task: FunctionTask, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments in the types that `task` declares, at any depth, since Flyte refuses `42` for a float.

    Best effort: a bool, a value that does not fit and an argument whose type cannot be read are left as they are.
    """
    try:
        hints = typing.get_type_hints(task.func, include_extras=True)
    except (AttributeError, NameError, TypeError):
        return kwargs
    return {key: _coerce(value, hints[key]) if key in hints else value for key, value in kwargs.items()}


def _coerce(value: Any, hint: Any) -> Any:
    try:
        coerced = pydantic.TypeAdapter(hint).validate_python(value)
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return value
    return _keep_bools(value, coerced)


def _keep_bools(given: Any, coerced: Any) -> Any:
    if isinstance(given, bool):
        return given
    if isinstance(given, list) and type(coerced) in (list, tuple) and len(given) == len(coerced):
        return type(coerced)(map(_keep_bools, given, coerced))
    if isinstance(given, dict) and isinstance(coerced, dict):
        return {key: _keep_bools(given.get(key), value) for key, value in coerced.items()}
    if isinstance(given, dict) and (isinstance(coerced, pydantic.BaseModel) or dataclasses.is_dataclass(coerced)):
        fields = getattr(coerced, "__dict__", {})
        fields.update(_keep_bools(given, fields))
    return coerced


def task_json_schema(task: FunctionTask) -> dict[str, Any]:
    """The JSON schema of the inputs that a model may give a task, as Flyte's type engine sees them."""
    hints = {name: hint for name, (hint, _) in task.interface.inputs.items()}
    hidden = {name for name, hint in hints.items() if unmarked(hint)[1] - {INPUT}} | runtime_parameters(hints).keys()
    inputs = {name: declared for name, declared in task.interface.inputs.items() if name not in hidden}
    return dataclasses.replace(task.interface, inputs=inputs).json_schema
