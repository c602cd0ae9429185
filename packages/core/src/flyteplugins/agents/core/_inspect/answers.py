"""Checks an answer against its question's JSON schema, in a process that may not have the question's Python type."""

import contextlib
import datetime
import functools
import re
import uuid
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import pydantic
import referencing
import referencing.exceptions

from .._codec import Json
from .._errors import ConfigError
from .._records.waits import Wait
from .._text import printable, shorten

_NUMBER = re.compile(r"[-+]?[\d.]+")
# The formats that pydantic writes into a schema are checked as pydantic will read them.
_FORMATS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "duration": datetime.timedelta,
    "time": datetime.time,
    "uri": pydantic.AnyUrl,
    "uuid": uuid.UUID,
}


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[jsonschema.ValidationError]:
    """Go by the digits as they are written. In binary, 19.99 is not a multiple of 0.01."""
    for error in _STANDARD["multipleOf"](validator, step, value, schema):
        if Fraction(str(value)) % Fraction(str(step)):
            yield error


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[jsonschema.ValidationError]:
    """pydantic reads patterns that `re` cannot. The run checks those itself, and asks again if need be."""
    with contextlib.suppress(re.error):
        yield from _STANDARD["pattern"](validator, pattern, value, schema)


_STANDARD: dict[str, Any] = jsonschema.Draft202012Validator.VALIDATORS
_Validator = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    jsonschema.Draft202012Validator, {"multipleOf": _multiple_of, "pattern": _pattern}
)


def errors(wait: Wait, value: Json) -> list[jsonschema.ValidationError]:
    """Return every way in which the value does not fit."""
    formats = jsonschema.FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        formats.checks(name, raises=pydantic.ValidationError)(functools.partial(_has_format, kind))
    # With an empty registry, a reference in an imported schema is never fetched.
    validator = _Validator(wait.schema or {}, format_checker=formats, registry=referencing.Registry())
    try:
        return list(validator.iter_errors(value))
    except referencing.exceptions.Unresolvable as unresolvable:
        raise ConfigError(
            f"The schema of question {wait.id} refers to another, which is not at hand."
        ) from unresolvable


def check(wait: Wait, value: Json) -> None:
    """Raise `ConfigError` unless the value fits."""
    if error := jsonschema.exceptions.best_match(errors(wait, value)):
        where = f" at `{'.'.join(map(str, error.absolute_path))}`" if error.absolute_path else ""
        raise ConfigError(
            printable(f"This answer does not fit{where}: {shorten(error.message, 300)}. ")
            + f"Question {wait.id} is still open."
        )


def _has_format(kind: type, value: object) -> bool:
    if isinstance(value, str):
        if kind in (datetime.date, datetime.datetime) and _NUMBER.fullmatch(value):
            return False  # pydantic would read "2030" as that many seconds after 1970.
        pydantic.TypeAdapter(kind).validate_python(value)
    return True
