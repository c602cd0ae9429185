"""Tells quickly whether a value is plain JSON, which is stored as it is."""

from itertools import chain
from typing import Any

from .._codec import HUGE_INTEGER, MAX_DEPTH

_SIMPLE = {type(None), bool, float, str}
_PLAIN_TYPES = {*_SIMPLE, int, list, dict}
_FEW = 16


def is_plain(value: object) -> bool:
    """Whether writing a value as JSON and reading it back gives an equal one, with the same types throughout."""
    if type(value) is str or (type(value) is dict and len(value) <= _FEW and _is_flat(value)):
        return True
    # One level at a time, so that the loops over items run in C.
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        types = set(map(type, level))
        if not types <= _PLAIN_TYPES:
            return False
        if int in types and max(map(abs, _only(int, level, types))) >= HUGE_INTEGER:
            return False
        if list not in types and dict not in types:
            return True
        lists, dicts = _distinct(_only(list, level, types)), _distinct(_only(dict, level, types))
        if not set(map(type, chain.from_iterable(dicts))) <= {str}:
            return False
        level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]
    return False


def _is_flat(arguments: dict[Any, Any]) -> bool:
    """Most tools take a few texts and numbers, for which a plain loop is the quickest check."""
    for key, item in arguments.items():
        if type(key) is not str or not (type(item) in _SIMPLE or (type(item) is int and abs(item) < HUGE_INTEGER)):
            return False
    return True


def _only(wanted: type, level: list[Any], types: set[type]) -> list[Any]:
    if wanted not in types:
        return []
    return level if len(types) == 1 else [item for item in level if type(item) is wanted]


def _distinct(containers: list[Any]) -> list[Any]:
    """Without this, a list that contains itself twice would double the work at each level."""
    if len(set(map(id, containers))) == len(containers):
        return containers
    return list({id(container): container for container in containers}.values())
