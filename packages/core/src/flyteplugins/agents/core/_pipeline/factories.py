"""`S`."""

import builtins
from collections import Counter
from collections.abc import Callable
from typing import Any, ParamSpec

from . import shapes, ui
from .change import Change, CheckError, State, copied, is_scoped
from .nodes import Capture, Leaf, Node, Switch, union
from .transform import STransform, as_node

P = ParamSpec("P")


def _as_factory(node_type: Callable[P, Node]) -> Callable[P, STransform]:
    return lambda *args, **keywords: STransform._of(node_type(*args, **keywords))


_leaf = _as_factory(Leaf)


def _switch(name: str, key: str | None, choose: Callable[[State], str | None], routes: dict[str, Any]) -> STransform:
    return STransform._of(Switch(name, key, choose, {label: as_node(route) for label, route in routes.items()}))


class S:
    """Makes state transforms. None changes its input, and none removes a key that starts `app:`, `user:` or `temp:`."""

    @staticmethod
    def pick(*keys: str) -> STransform:
        """Keep only these session keys."""
        kept = frozenset(_checked(keys))
        return _leaf(
            ["pick", *keys],
            lambda _: Change(kept=kept),
            reads=None,
            writes=keys,
            leaves=lambda known: known and frozenset(key for key in known if key in kept or is_scoped(key)),
        )

    @staticmethod
    def drop(*keys: str) -> STransform:
        """Remove these session keys."""
        removed = frozenset(key for key in _checked(keys) if not is_scoped(key))
        return _leaf(
            ["drop", *keys],
            lambda state: Change({}, frozenset(state), removed),
            reads=None,
            writes=None,
            leaves=lambda known: known and known - removed,
        )

    @staticmethod
    def rename(**mapping: str) -> STransform:
        """Rename session keys, all at once: `old="new"`."""
        targets = [new for new in _checked(mapping.values()) if new]
        if bad := [new for new, count in Counter(targets).items() if count > 1 or is_scoped(new)]:
            raise ValueError(f"Cannot rename to {bad[0]!r}: each new name must be a session key, and be used once.")
        moves = {old: new for old, new in mapping.items() if new and not is_scoped(old)}

        def change(state: State) -> Change:
            updates = {new: state[old] for old, new in moves.items() if old in state}
            return Change(updates, frozenset(state), frozenset(moves.keys() & state.keys() - updates.keys()))

        return _leaf(
            ["rename", *mapping],
            change,
            reads=mapping,
            writes=targets,
            leaves=lambda known: union([known and known - moves.keys(), frozenset(targets)]),
        )

    @staticmethod
    def default(**defaults: Any) -> STransform:
        """Write those of these keys that are absent."""

        def change(state: State) -> Change:
            return Change({key: copied(value) for key, value in defaults.items() if key not in state})

        return _leaf(["default", *defaults], change, reads=defaults, writes=defaults, optional=defaults)

    @staticmethod
    def merge(*keys: str, into: str, fn: Callable[..., Any] | None = None) -> STransform:
        """Write `fn` of these keys' values, or by default a line for each that is present and not `None`."""

        def change(state: State) -> Change:
            if fn is None:
                return Change({into: "\n".join(str(state[key]) for key in keys if state.get(key) is not None)})
            if missing := [key for key in keys if key not in state]:
                raise CheckError(f"Cannot merge into {into!r}: the state lacks {_listed(missing)}.")
            return Change({into: fn(*(copied(state[key]) for key in keys))})

        return _leaf(["merge", *_checked(keys)], change, reads=keys, writes=[into], calls_user=fn is not None)

    @staticmethod
    def transform(key: str, fn: Callable[[Any], Any]) -> STransform:
        """Replace a key's value with `fn(value)`, if it is present."""

        def change(state: State) -> Change:
            return Change({key: fn(copied(state[key]))} if key in state else {})

        return _leaf(["transform", key], change, reads=[key], writes=[key], calls_user=True)

    @staticmethod
    def guard(predicate: Callable[[dict[str, Any]], object], msg: str = "State guard failed") -> STransform:
        """Raise `ValueError(msg)` unless `predicate(state)` is true."""

        def change(state: State) -> Change:
            if not predicate(copied(dict(state))):
                raise CheckError(msg)
            return Change()

        return _leaf(["guard"], change, reads=None, calls_user=True)

    @staticmethod
    def log(*keys: str, label: str = "") -> STransform:
        """Print these keys, or the whole state."""

        def change(state: State) -> Change:
            shown = {key: state.get(key, "<missing>") for key in keys} if keys else dict(state)
            print(f"[{label}] {shown}" if label else shown)
            return Change()

        return _leaf(["log", *_checked(keys)], change, reads=keys or None)

    @staticmethod
    def compute(**factories: Callable[[dict[str, Any]], Any]) -> STransform:
        """Write `key=fn(state)` for each key. Every function sees the incoming state."""

        def change(state: State) -> Change:
            return Change({key: fn(copied(dict(state))) for key, fn in factories.items()})

        return _leaf(["compute", *factories], change, reads=None, writes=factories, calls_user=True)

    @staticmethod
    def set(**values: Any) -> STransform:
        """Write these values."""
        return _leaf(["set", *values], lambda _: Change(copied(values)), writes=values)

    @staticmethod
    def capture(key: str) -> STransform:
        """Write the user's message, in a pipeline. On a dict it changes nothing."""
        return STransform._of(Capture(key))

    @staticmethod
    def identity() -> STransform:
        """Change nothing."""
        return _leaf(["identity"], lambda _: Change())

    @staticmethod
    def when(predicate: Callable[[dict[str, Any]], object] | str, transform: Any) -> STransform:
        """Run a transform or a step if `predicate(state)`, or the value of the key that it names, is true."""

        def choose(state: State) -> str | None:
            holds = state.get(predicate) if isinstance(predicate, str) else predicate(copied(dict(state)))
            return "then" if holds else None

        key = predicate if isinstance(predicate, str) else None
        return _switch("when" if key is None else f"when_{key}", key, choose, {"then": transform})

    @staticmethod
    def branch(key: str, /, **transforms: Any) -> STransform:
        """Run the transform or step that is named `str(state[key])`, if there is one."""
        return _switch(
            f"branch_{key}", key, lambda state: None if state.get(key) is None else str(state[key]), transforms
        )

    @staticmethod
    def accumulate(key: str, *, into: str | None = None) -> STransform:
        """Append a key's value to the list at `into`, by default `<key>_all`."""
        return _appending("accumulate", key, into or f"{key}_all", None)

    @staticmethod
    def counter(key: str, step: float = 1) -> STransform:
        """Add `step` to a key, which starts at 0."""

        def change(state: State) -> Change:
            return Change({key: state.get(key, 0) + step})

        return _leaf(["counter", key], change, reads=[key], writes=[key], optional=[key])

    @staticmethod
    def history(key: str, max_size: int = 10) -> STransform:
        """Keep a key's latest values in `<key>_history`, oldest first."""
        if max_size < 1:
            raise ValueError(f"max_size takes a number from 1, not {max_size!r}.")
        return _appending("history", key, f"{key}_history", max_size)

    @staticmethod
    def validate(schema_cls: type, *, strict: bool = False) -> STransform:
        """Raise `ValueError` unless the state fits a pydantic model, a dataclass or another class."""

        def change(state: State) -> Change:
            try:
                shapes.check(schema_cls, copied(dict(state)), strict=strict)
            except Exception as error:
                raise CheckError(f"The state does not fit {schema_cls.__name__}: {error}") from error
            return Change()

        return _leaf(["validate", schema_cls.__name__], change, reads=None, calls_user=True)

    @staticmethod
    def require(*keys: str) -> STransform:
        """Raise `ValueError` unless each of these keys is present and true."""

        def change(state: State) -> Change:
            if missing := [key for key in keys if not state.get(key)]:
                raise CheckError(f"Required state keys are missing or empty: {_listed(missing)}.")
            return Change()

        return _leaf(["require", *_checked(keys)], change, reads=keys)

    @staticmethod
    def flatten(key: str, separator: str = ".") -> STransform:
        """Write each leaf of a nested dict under its path, which does not start with `key`."""

        def change(state: State) -> Change:
            if not isinstance(nested := state.get(key, {}), dict):
                raise TypeError(f"Cannot flatten {key!r}: it is a {type(nested).__name__}, not a dict.")
            return Change(dict(shapes.leaves(nested, separator)))

        return _leaf(["flatten", key], change, reads=[key], writes=None)

    @staticmethod
    def unflatten(separator: str = ".") -> STransform:
        """Turn each session key that has the separator into nested dicts."""
        if not separator:
            raise ValueError("The separator cannot be empty.")
        return _leaf(["unflatten"], lambda state: shapes.unflattened(state, separator), reads=None, writes=None)

    @staticmethod
    def zip(*keys: str, into: str = "zipped") -> STransform:
        """Write a list of tuples of these keys' items, as long as the shortest."""

        def change(state: State) -> Change:
            return Change({into: list(builtins.zip(*(state.get(key, ()) for key in keys), strict=False))})

        return _leaf(["zip", *_checked(keys)], change, reads=keys, writes=[into])

    @staticmethod
    def to_ui(*keys: str, surface: str = "default") -> STransform:
        """Add these keys to an A2UI surface's data. A pipeline also emits them, as `ui_update` events."""
        return STransform._of(ui.ToUi(_checked(keys), surface))

    @staticmethod
    def from_ui(*keys: str, surface: str = "default") -> STransform:
        """Copy these keys from an A2UI surface's data."""

        def change(state: State) -> Change:
            return Change({key: value for key, value in ui.surface_data(state, surface).items() if key in keys})

        source = [ui.data_key(surface)]  # Absent until the client has sent something.
        return _leaf(["from_ui", *_checked(keys)], change, reads=source, writes=keys, optional=source)

    @staticmethod
    def group_by(items_key: str, key_fn: Callable[[Any], Any], into: str) -> STransform:
        """Write a dict from `str(key_fn(item))` to the list of such items."""

        def change(state: State) -> Change:
            groups: dict[str, list[Any]] = {}
            for item in copied(state.get(items_key, ())):
                groups.setdefault(str(key_fn(item)), []).append(item)
            return Change({into: groups})

        return _leaf(["group_by", items_key], change, reads=[items_key], writes=[into], calls_user=True)


def _appending(factory: str, key: str, target: str, size: int | None) -> STransform:
    def change(state: State) -> Change:
        if not isinstance(items := state.get(target, []), list):
            raise TypeError(f"Cannot append to {target!r}: it is a {type(items).__name__}, not a list.")
        return Change({target: list(items) if state.get(key) is None else [*items, state[key]][-(size or 0) :]})

    return _leaf([factory, key], change, reads=[key, target], writes=[target], optional=[target])


def _checked(keys: Any) -> list[str]:
    if bad := [key for key in keys if not isinstance(key, str)]:
        raise TypeError(f"A state key is text, not {bad[0]!r}. Pass each key as an argument of its own.")
    return list(keys)


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys))
