"""Checks an answer against its question's JSON schema, in a process that may not have the question's Python type."""

import datetime
import functools
import re
import uuid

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


def errors(wait: Wait, value: Json) -> list[jsonschema.ValidationError]:
    """Return every way in which the value does not fit."""
    formats = jsonschema.FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        formats.checks(name, raises=pydantic.ValidationError)(functools.partial(_has_format, kind))
    # With an empty registry, a reference in an imported schema is never fetched.
    validator = jsonschema.Draft202012Validator(
        wait.schema or {}, format_checker=formats, registry=referencing.Registry()
    )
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
