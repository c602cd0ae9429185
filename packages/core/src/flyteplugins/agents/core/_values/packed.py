"""A value as one piece of JSON, for places that have no separate field for its types, such as a memory's state."""

from typing import Any

from .._codec import Json
from .._text import logger, printable
from .decode import decode
from .encode import Encoded, encode
from .plain import is_plain
from .shape import shown, unread_shape

_EXACT = "$exact"


def shape_and_types(value: object, owner: str) -> tuple[Json, Encoded]:
    """The plain JSON of a value and its exact form. Nothing is consumed.

    Raises `NotJsonError`, or whatever reading the value raises, if it holds an object that neither form can hold.
    """
    encoded = encode(value, owner)
    return unread_shape(value) if encoded.lacks("object") else shown(value), encoded


def pack(value: object, owner: str) -> Json:
    """Return JSON from which `unpack` rebuilds an equal value, of the same type. Plain JSON is returned as it is.

    A secret or an iterator is left out, with a warning that names it.

    Args:
        value: What to store. It is not consumed or changed.
        owner: What the value is, for messages: "the state key `cart`".

    Raises:
        TypeError: The value holds an object that cannot be stored. The message is the name of its type.
    """
    if is_plain(value) and not is_packed(value):
        return value
    shape, encoded = shape_and_types(value, owner)
    encoded.warn()
    return {_EXACT: encoded.json, "json": shape}


def unpack(stored: Json, *, keep_order: bool = False) -> Any:
    """Rebuild the value that `pack` was given. A part that was left out raises `UnstorableResultError` when used.

    If a class that it needs is not loaded, the value comes back as plain JSON, with a warning. With `keep_order`, each
    set lists its members in the order in which it first did, which matters if a model is shown them.
    """
    if not is_packed(stored):
        return stored
    decoded = decode(stored[_EXACT], keep_order=keep_order)
    if decoded.lacks or not decoded.problems:
        return decoded.value
    logger.warning("%s Its JSON takes its place.", printable(decoded.problems[0]))
    return stored["json"]


def is_packed(stored: object) -> bool:
    return type(stored) is dict and stored.keys() == {_EXACT, "json"}


def without_types(stored: Json) -> Json:
    """Replace whatever `pack` made, at any depth, with its plain JSON."""
    if is_packed(stored):
        return stored["json"]
    if type(stored) is dict:
        return {key: without_types(item) for key, item in stored.items()}
    return [without_types(item) for item in stored] if type(stored) is list else stored
