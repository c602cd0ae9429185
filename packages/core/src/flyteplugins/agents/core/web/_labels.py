"""Reads the `label=KEY=VALUE` parameters of a request."""

from collections.abc import Iterable

from .._api import ConfigError


def split_labels(given: Iterable[str]) -> list[tuple[str, str]]:
    """Return the key and the value of each label that is not empty. Raises `ConfigError` for a malformed one."""
    pairs = []
    for text in filter(None, given):
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ConfigError(f"Write a label as KEY=VALUE, such as customer=c7, not {text!r}.")
        pairs.append((key, value))
    return pairs


def key_with_two_values(pairs: Iterable[tuple[str, str]]) -> str | None:
    """Return a key that is given two different values, if there is one. No run can match such labels."""
    first: dict[str, str] = {}
    return next((key for key, value in pairs if first.setdefault(key, value) != value), None)
