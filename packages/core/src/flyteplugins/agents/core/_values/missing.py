"""What a replay hands on in place of something that its record does not hold."""

import sys
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import pydantic

from .._errors import UnstorableResultError

_RUN_IT_AGAIN = (
    'To run the step again, pass on_drift="rerun" to a pipeline or a fan-out. For an agent, or a step that needs '
    "approval or is not retry-safe, fork the run at that step with `flyte agents fork`. A Flyte task cannot pass such "
    "a value on at all, so make that step a plain function."
)


class Missing:
    """Raises as soon as it is used, so that a replay stops only if it needs the value.

    Args:
        problem: A sentence that says which value this is, and why the record lacks it.
        text: What `str` gave for the value, if that was recorded because a model was shown it.
    """

    def __init__(self, problem: str, text: str | None = None) -> None:
        self._problem = problem
        self._text = text

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnstorableResultError(f"{self._problem} This attempt needs it. {_RUN_IT_AGAIN}")

    __repr__ = __bytes__ = __bool__ = __len__ = __iter__ = __contains__ = __getitem__ = __call__ = _refuse
    __int__ = __float__ = __add__ = __radd__ = __lt__ = __gt__ = __enter__ = __exit__ = _refuse

    def __str__(self) -> str:
        return self._refuse() if self._text is None else self._text

    def __eq__(self, other: object) -> bool:
        return other is self or self._refuse()

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Libraries look for such names to learn what kind of object they have.
            raise AttributeError(name)
        self._refuse()

    def __deepcopy__(self, _: object) -> Self:
        return self


class MissingSecret(Missing):
    """The content of a secret. Pydantic asks only whether it is empty, in order to show it as asterisks."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True

    def get_secret_value(self) -> Self:
        """Takes the place of the secret's own method, so that the error comes where the user's code asks."""
        if sys._getframe(1).f_globals.get("__name__") != pydantic.SecretStr.__module__:
            self._refuse()
        return self


class MissingIterator(Missing, Iterator[Any]):
    __next__ = Missing._refuse
