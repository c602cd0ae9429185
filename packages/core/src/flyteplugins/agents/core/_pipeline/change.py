"""A change to a state, and how changes combine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

State: TypeAlias = Mapping[str, Any]

APP, USER, TEMP = "app:", "user:", "temp:"


class CheckError(ValueError):
    """A guard, a requirement or a validation failed."""


def is_scoped(key: object) -> bool:
    return isinstance(key, str) and key.startswith((APP, USER, TEMP))


def lasting(state: State) -> dict[str, Any]:
    """The part of a state that may be stored."""
    return {key: value for key, value in state.items() if not key.startswith(TEMP)}


def copied(value: Any) -> Any:
    """A copy of a value's plain containers, so that editing it in place changes nothing else."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, set, tuple) else value


@dataclass(frozen=True, eq=False)
class StateDelta:
    """Entries to overlay on a state. Nothing is removed."""

    updates: dict[str, Any]
    _state_change: str = field(default="updates", init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return _same(self.updates, other.updates if isinstance(other, StateDelta) else other)


@dataclass(frozen=True, eq=False)
class StateReplacement:
    """Entries to overlay on just the scoped keys of a state."""

    new_state: dict[str, Any]
    _state_change: str = field(default="new_state", init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return _same(self.new_state, other.new_state if isinstance(other, StateReplacement) else other)


def _same(content: dict[str, Any], other: object) -> bool:
    return isinstance(other, Mapping) and content == other


@dataclass(frozen=True)
class Change:
    """A replacement has the session keys that it `kept`. It tells those that it `removed` by name from the rest."""

    updates: dict[str, Any] = field(default_factory=dict)
    kept: frozenset[str] | None = None
    removed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, returned: object, state: State, name: str) -> "Change":
        """What a user's function means by its result."""
        if isinstance(returned, dict) and (kind := returned.get("_state_change")):  # A step's result comes as JSON.
            returned = (StateDelta if kind == "updates" else StateReplacement)(returned[kind])
        if isinstance(returned, StateReplacement):
            new = returned.new_state
            changed = {key: value for key, value in new.items() if key not in state or differs(state[key], value)}
            return cls(changed, frozenset(new))
        updates = returned.updates if isinstance(returned, StateDelta) else {} if returned is None else returned
        if not (isinstance(updates, Mapping) and all(isinstance(key, str) for key in updates)):
            raise TypeError(
                f"`{name}` returned a {type(returned).__name__}. Return a dict of the keys to change, or None; or "
                'name a key for its result, with step(..., writes="key").'
            )
        return cls(dict(updates))

    def spares(self, key: str) -> bool:
        return is_scoped(key) or ((self.kept is None or key in self.kept) and key not in self.removed)

    def apply(self, state: State) -> dict[str, Any]:
        return {key: value for key, value in state.items() if self.spares(key)} | self.updates

    def described(self, state: State) -> StateDelta | StateReplacement:
        if self.kept is None:
            return StateDelta(self.updates)
        return StateReplacement(self.apply({key: value for key, value in state.items() if not is_scoped(key)}))

    def then(self, later: "Change") -> "Change":
        """The net effect of this change, and of one made to its result."""
        updates = {key: value for key, value in self.updates.items() if later.spares(key)} | later.updates
        kept = later.kept if self.kept is None else frozenset(filter(later.spares, self.kept))
        return Change(updates, kept, (self.removed | later.removed) - updates.keys())

    def beside(self, other: "Change") -> "Change":
        """The effect of two changes made to the same state."""
        updates, kept = self.updates | other.updates, [part.kept for part in (self, other) if part.kept is not None]
        return Change(
            updates, frozenset().union(*kept) if kept else None, (self.removed | other.removed) - updates.keys()
        )


def differs(first: object, second: object) -> bool:
    try:
        return first is not second and (type(first) is not type(second) or bool(first != second))
    except (TypeError, ValueError):  # An array has no plain answer.
        return True
