"""Records the edits that a step makes in place to an object that the caller passed, and that cannot be stored whole.

A retry gets such an object from the caller again, as it was at first. Attributes that can be stored are recorded and
set again. Of any other edit, such as one to an array, a digest is recorded, so that a retry without it stops.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Literal

from .._codec import Json, digest
from .._digests import array_digest, is_credential
from .._errors import UnstorableResultError
from .._text import logger, printable
from .._values.encode import encode
from .._values.packed import pack, unpack
from .change import State

_DEEPEST = 8


@dataclass(frozen=True)
class _Part:
    """One part of an object. A "live" part is a connection, a lock or a credential, and is never looked into.

    Attributes:
        mark: A fingerprint, which changes when the part does. The parts inside a "holder" have marks of their own.
        attribute: The path of the object that has this part as an attribute, and the attribute's name.
    """

    kind: Literal["value", "array", "holder", "live"]
    mark: str
    value: object
    is_private: bool
    attribute: tuple[str, str] | None


class Snapshot:
    """The parts of an object at one moment, by paths such as `.owner.tags[0]`."""

    def __init__(self, value: object) -> None:
        self.parts: dict[str, _Part] = {}
        self._seen: set[int] = set()
        self._add(value, "", 0, is_private=False, attribute=None)

    def mark(self, path: str) -> str | None:
        return self.parts[path].mark if path in self.parts else None

    def _add(
        self, value: object, path: str, depth: int, *, is_private: bool, attribute: tuple[str, str] | None
    ) -> None:
        def note(kind: Any, mark: str) -> None:
            self.parts[path] = _Part(kind, mark, value, is_private, attribute)

        if (contents := array_digest(value)) is not None:
            return note("array", contents)
        if depth and not (encoded := encode(value, path)).losses and not _names_credential(encoded.json):
            return note("value", digest(encoded.json))
        if depth > _DEEPEST or (children := _children(value)) is None:
            return note("live", str(id(value)))
        note("holder", type(value).__qualname__)
        if id(value) not in self._seen:
            self._seen.add(id(value))
            for step, name, item in children:
                is_attribute = step.startswith(".")
                private = is_private or step.startswith("._")
                if is_credential(name):
                    self.parts[path + step] = _Part("live", str(id(item)), item, private, None)
                else:
                    place = (path, name) if is_attribute else None
                    self._add(item, path + step, depth + 1, is_private=private, attribute=place)
        return None


def edits_since(before: Snapshot, value: object, key: str) -> Json:
    """Return the record of how `value`, which is under `key` in the state, has changed. It is empty if it has not."""
    now = Snapshot(value)
    both = before.parts | now.parts
    changed = [path for path in both if before.mark(path) != now.mark(path)]
    live = {path for side in (before, now) for path, part in side.parts.items() if part.kind == "live"}
    reconnected = bool(live.intersection(changed))
    values, marks, lost = [], {}, []
    for path in changed:
        part = both[path]
        owner = before.parts.get(part.attribute[0]) if part.attribute else None
        if live and part.is_private:  # A client's own bookkeeping.
            continue
        if part.kind == "value" and part.attribute and owner and owner.kind == "holder" and path in now.parts:
            # Flags and expiry times that came with a new connection or token would be false in another process.
            if reconnected:
                lost.append(path)
            else:
                values.append([*part.attribute, pack(part.value, f"`{key}{path}`")])
        elif part.kind == "array" or not live:
            marks[path] = [before.mark(path), now.mark(path)]
        elif path not in live:
            lost.append(path)
    if lost:
        message = (
            "A step changed `%s` in place. `%s` holds a connection or a credential, so a replay leaves it as it is."
        )
        logger.warning(message, printable(key + lost[0]), printable(key))
    return {name: part for name, part in (("values", values), ("marks", marks)) if part}


def is_unedited(value: object, record: Json) -> bool:
    """Whether `record` has edits that cannot be repeated, and `value` is as it was before them."""
    now, marks = Snapshot(value), record.get("marks", {})
    return bool(marks) and all(now.mark(path) == before for path, (before, _) in marks.items())


class ReplayedEdits:
    """Repeats recorded edits, and remembers those that it could not repeat."""

    def __init__(self) -> None:
        # By the id of an object: for each path in it, the step that edited it last, and the mark that this left.
        self._expected: dict[int, dict[str, tuple[str, str | None]]] = {}
        self._objects: dict[int, tuple[str, object]] = {}

    def repeat(self, step: str, key: str, value: object, record: Json) -> None:
        parts = Snapshot(value).parts
        expected = self._expected.setdefault(id(value), {})
        self._objects[id(value)] = key, value
        for path, name, stored in record.get("values", ()):
            expected.pop(f"{path}.{name}", None)
            if path in parts and parts[path].kind == "holder":
                object.__setattr__(parts[path].value, name, unpack(stored))  # The step has run any setter already.
            else:
                expected[f"{path}.{name}"] = step, digest(encode(unpack(stored), path).json)
        expected |= {path: (step, mark) for path, (_, mark) in record.get("marks", {}).items()}

    def check(self, run_id: str, read: State | None = None) -> None:
        """Raise if an object lacks an edit. With `read`, check only its objects, which a step is then free to change.

        A retry in the same process passes, because its objects have been edited already.
        """
        wanted = self._expected.keys() if read is None else self._expected.keys() & map(id, read.values())
        for known in list(wanted):
            key, value = self._objects[known]
            now = Snapshot(value)
            for path, (step, mark) in self._expected[known].items():
                if now.mark(path) != mark:
                    raise UnstorableResultError(
                        printable(f"The step `{step}` of run {run_id!r} edited `{key}{path}` in place. ")
                        + 'That edit cannot be stored, so this attempt lacks it. Pass on_drift="rerun" to run the step '
                        "again, if it is retry-safe and needs no approval, or else start a new run. To avoid this, "
                        "have the step return a value that can be stored."
                    )
            del self._expected[known]


def _children(value: object) -> list[tuple[str, str, object]] | None:
    """For each thing that a value holds: its step in a path, its name, and the thing. `None` for a live object."""
    cls = type(value)
    if isinstance(value, dict):
        return [(f"[{key!r}]", str(key), item) for key, item in list(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", "", item) for index, item in enumerate(list(value))]
    if isinstance(value, type | Iterator) or _is_standard(cls):
        return None
    attributes = dict(getattr(value, "__dict__", {}))
    for base in cls.__mro__:
        slots = [name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]
        attributes |= {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    if not attributes and not hasattr(value, "__dict__"):
        return None
    return [(f".{name}", name, item) for name, item in attributes.items()]


def _is_standard(cls: type) -> bool:
    return cls is not SimpleNamespace and cls.__module__.partition(".")[0] in sys.stdlib_module_names


def _names_credential(json: Json) -> bool:
    if isinstance(json, Mapping):
        return any(is_credential(key) or _names_credential(item) for key, item in json.items())
    return isinstance(json, list) and any(map(_names_credential, json))
