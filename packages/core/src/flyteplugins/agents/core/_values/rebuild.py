"""A step's result as a replay gets it, from its exact form or, if that no longer serves, from its plain JSON."""

from collections.abc import Callable
from typing import Any

from .._codec import Json, from_json, to_json
from .._errors import UnstorableResultError
from .._text import logger, printable
from .decode import Decoded, decode
from .missing import Missing
from .plain import is_plain


def for_python(exact: Json, shape: Json, declared: Any) -> Any:
    """The result for the user's code. A part that cannot be rebuilt raises when it is used."""
    decoded = decode(exact, declared)
    return _as_declared(decoded, shape, declared)


def for_sdk_as_text(exact: Json, shape: Json, declared: Any, text: str | None) -> object:
    """The result for an SDK that shows the model its `str`, which was `text`."""
    decoded = decode(exact, declared, keep_order=True)
    value = _as_declared(decoded, shape, declared)
    if text is not None and not _succeeds(str, value):
        return Missing(" ".join(decoded.problems or decoded.lacks.values()), text)
    return value


def for_sdk_as_json(exact: Json, otherwise: Callable[[], object]) -> object:
    """The result for an SDK that shows the model its JSON. If that needs a missing part, `otherwise` gives it."""
    decoded = decode(exact, keep_order=True)
    if not (decoded.problems or decoded.lacks) or _succeeds(to_json, decoded.value):
        return decoded.value
    _warn(" ".join(decoded.problems or decoded.lacks.values()), "as JSON")
    return otherwise()


def _as_declared(decoded: Decoded, shape: Json, declared: Any) -> Any:
    """After a deploy has renamed a class, the declared type may still fit. The JSON has asterisks for a secret."""
    if decoded.problems and not decoded.lacks and not is_plain(fitted := from_json(shape, declared)):
        _warn(decoded.problems[0], "as its declared type")
        return fitted
    return decoded.value


def _succeeds(show: Callable[[Any], object], value: object) -> bool:
    try:
        show(value)
    except (TypeError, UnstorableResultError):
        return False
    return True


def _warn(problem: str, how: str) -> None:
    logger.warning("%s This replay hands the result on %s.", printable(problem), how)
