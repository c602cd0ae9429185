"""Changes to a pipeline's state, and the rules for combining them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

State: TypeAlias = Mapping[str, Any]

APP, USER, TEMP = "app:", "user:", "temp:"


class CheckError(ValueError):
    """A guard, a requirement or a validation failed."""


def is_scoped(key: object) -> bool:
    """Return whether a key starts with `app:`, `user:` or `temp:`. Any other key is a session key."""
    return isinstance(key, str) and key.startswith((APP, USER, TEMP))


def in_scope(prefix: str, state: State) -> dict[str, Any]:
    """Return the part of a state whose keys start with `app:`, `user:` or `temp:`, whichever `prefix` is."""
    return {key: value for key, value in state.items() if key.startswith(prefix)}


def lasting(state: State) -> dict[str, Any]:
    """Return the state without its `temp:` keys, which are never stored."""
    return {key: value for key, value in state.items() if not key.startswith(TEMP)}


def copied(value: Any) -> Any:
    """Copy the dicts, lists, sets and tuples in a value, so that user code cannot edit the original in place."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return type(value)(map(copied, value)) if type(value) in (list, set, tuple) else value


@dataclass(frozen=True, eq=False)
class StateDelta:
    """A change that writes the keys in `updates`, and removes nothing."""

    updates: dict[str, Any]
    _state_change: str = field(default="updates", init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return _equals_mapping(self.updates, other.updates if isinstance(other, StateDelta) else other)


@dataclass(frozen=True, eq=False)
class StateReplacement:
    """A change that replaces all session keys with `new_state`. `app:`, `user:` and `temp:` keys are kept."""

    new_state: dict[str, Any]
    _state_change: str = field(default="new_state", init=False, repr=False)

    def __eq__(self, other: object) -> bool:
        return _equals_mapping(self.new_state, other.new_state if isinstance(other, StateReplacement) else other)


def _equals_mapping(content: dict[str, Any], other: object) -> bool:
    return isinstance(other, Mapping) and content == other


@dataclass(frozen=True)
class Change:
    """The internal form of a change to a state.

    Attributes:
        updates: The keys to write.
        kept: The session keys that survive, or `None` if all do.
        removed: The keys that were dropped by name. These go even if a change made in parallel keeps them.
    """

    updates: dict[str, Any] = field(default_factory=dict)
    kept: frozenset[str] | None = None
    removed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, returned: object, state: State, name: str) -> "Change":
        """Convert what the user's function `name` returned into a change. Raises `TypeError` if it is not one."""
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

    def keeps(self, key: str) -> bool:
        """Return whether an existing key survives this change."""
        return is_scoped(key) or ((self.kept is None or key in self.kept) and key not in self.removed)

    def apply(self, state: State) -> dict[str, Any]:
        return {key: value for key, value in state.items() if self.keeps(key)} | self.updates

    def to_public(self, state: State) -> StateDelta | StateReplacement:
        """Return this change in the form that users see."""
        if self.kept is None:
            return StateDelta(self.updates)
        return StateReplacement(self.apply({key: value for key, value in state.items() if not is_scoped(key)}))

    def then(self, later: "Change") -> "Change":
        """Combine this change with one that is applied after it."""
        updates = {key: value for key, value in self.updates.items() if later.keeps(key)} | later.updates
        kept = later.kept if self.kept is None else frozenset(filter(later.keeps, self.kept))
        return Change(updates, kept, (self.removed | later.removed) - updates.keys())

    def beside(self, other: "Change") -> "Change":
        """Combine two changes that were made in parallel to the same state. If both write a key, `other` wins."""
        updates, kept = self.updates | other.updates, [part.kept for part in (self, other) if part.kept is not None]
        return Change(
            updates, frozenset().union(*kept) if kept else None, (self.removed | other.removed) - updates.keys()
        )


def differs(first: object, second: object) -> bool:
    """Return whether two values differ in type or content. Values that cannot be compared count as different."""
    try:
        return first is not second and (type(first) is not type(second) or bool(first != second))
    except (TypeError, ValueError):  # Comparing arrays does not give a single bool.
        return True
