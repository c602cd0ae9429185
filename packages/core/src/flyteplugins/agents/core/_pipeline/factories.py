"""`S`, whose methods build the standard state transforms."""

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
    """Builds state transforms.

    No transform modifies the state that it is given. A key that starts with `app:`, `user:` or `temp:` is never
    removed; every other key is a session key. A method that takes `*keys` raises `TypeError` if one is not text.
    """

    @staticmethod
    def pick(*keys: str) -> STransform:
        """Keep only the session keys named in `keys`, and remove the others."""
        kept = frozenset(_check_keys(keys))
        return _leaf(
            ["pick", *keys],
            lambda _: Change(kept=kept),
            reads=None,
            writes=keys,
            keys_after=lambda known: known and frozenset(key for key in known if key in kept or is_scoped(key)),
        )

    @staticmethod
    def drop(*keys: str) -> STransform:
        """Remove the session keys named in `keys`."""
        removed = frozenset(key for key in _check_keys(keys) if not is_scoped(key))
        return _leaf(
            ["drop", *keys],
            lambda state: Change({}, frozenset(state), removed),
            reads=None,
            writes=None,
            keys_after=lambda known: known and known - removed,
        )

    @staticmethod
    def rename(**mapping: str) -> STransform:
        """Rename session keys. All renames happen at once, so two keys can swap names.

        Args:
            **mapping: The new name of each key, as `old="new"`.

        Raises:
            ValueError: A new name is used twice, or is not a session key.
        """
        targets = [new for new in _check_keys(mapping.values()) if new]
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
            keys_after=lambda known: union([known and known - moves.keys(), frozenset(targets)]),
        )

    @staticmethod
    def default(**defaults: Any) -> STransform:
        """Write each `key=value` in `defaults` whose key is absent from the state."""

        def change(state: State) -> Change:
            return Change({key: copied(value) for key, value in defaults.items() if key not in state})

        return _leaf(["default", *defaults], change, reads=defaults, writes=defaults, optional=defaults)

    @staticmethod
    def merge(*keys: str, into: str, fn: Callable[..., Any] | None = None) -> STransform:
        """Combine the values of several keys into one key.

        Args:
            *keys: The keys to read.
            into: The key to write.
            fn: Gets the values as positional arguments. With it, the transform raises `ValueError` if a key is absent.
                Without it, the values that are present and not `None` are joined with newlines.
        """

        def change(state: State) -> Change:
            if fn is None:
                return Change({into: "\n".join(str(state[key]) for key in keys if state.get(key) is not None)})
            if missing := [key for key in keys if key not in state]:
                raise CheckError(f"Cannot merge into {into!r}: the state lacks {_quote_keys(missing)}.")
            return Change({into: fn(*(copied(state[key]) for key in keys))})

        return _leaf(["merge", *_check_keys(keys)], change, reads=keys, writes=[into], calls_user=fn is not None)

    @staticmethod
    def transform(key: str, fn: Callable[[Any], Any]) -> STransform:
        """Replace the value of `key` with `fn(value)`. Do nothing if the key is absent."""

        def change(state: State) -> Change:
            return Change({key: fn(copied(state[key]))} if key in state else {})

        return _leaf(["transform", key], change, reads=[key], writes=[key], calls_user=True)

    @staticmethod
    def guard(predicate: Callable[[dict[str, Any]], object], msg: str = "State guard failed") -> STransform:
        """Check the state. The transform raises `ValueError(msg)` unless `predicate(state)` is true."""

        def change(state: State) -> Change:
            if not predicate(copied(dict(state))):
                raise CheckError(msg)
            return Change()

        return _leaf(["guard"], change, reads=None, calls_user=True)

    @staticmethod
    def log(*keys: str, label: str = "") -> STransform:
        """Print the values of `keys`, or the whole state if none are named. `label` is printed first, in brackets."""

        def change(state: State) -> Change:
            shown = {key: state.get(key, "<missing>") for key in keys} if keys else dict(state)
            print(f"[{label}] {shown}" if label else shown)
            return Change()

        return _leaf(["log", *_check_keys(keys)], change, reads=keys or None)

    @staticmethod
    def compute(**factories: Callable[[dict[str, Any]], Any]) -> STransform:
        """For each `key=fn` in `factories`, write `fn(state)` to the key. All functions see the same state."""

        def change(state: State) -> Change:
            return Change({key: fn(copied(dict(state))) for key, fn in factories.items()})

        return _leaf(["compute", *factories], change, reads=None, writes=factories, calls_user=True)

    @staticmethod
    def set(**values: Any) -> STransform:
        """Write each `key=value` in `values`, replacing any existing value."""
        return _leaf(["set", *values], lambda _: Change(copied(values)), writes=values)

    @staticmethod
    def capture(key: str) -> STransform:
        """Write the user's message to `key`. Outside a pipeline's run there is no message, so nothing changes."""
        return STransform._of(Capture(key))

    @staticmethod
    def identity() -> STransform:
        """Leave the state as it is."""
        return _leaf(["identity"], lambda _: Change())

    @staticmethod
    def when(predicate: Callable[[dict[str, Any]], object] | str, transform: Any) -> STransform:
        """Run a transform only if a condition holds.

        Args:
            predicate: A function of the state, or the name of a key whose value must be true.
            transform: The transform, step or function to run.
        """

        def choose(state: State) -> str | None:
            holds = state.get(predicate) if isinstance(predicate, str) else predicate(copied(dict(state)))
            return "then" if holds else None

        key = predicate if isinstance(predicate, str) else None
        return _switch("when" if key is None else f"when_{key}", key, choose, {"then": transform})

    @staticmethod
    def branch(key: str, /, **transforms: Any) -> STransform:
        """Choose a transform by the value of a key. Do nothing if none matches.

        Args:
            key: The key to read. Its value is converted with `str`.
            **transforms: The transform, step or function to run for each value.
        """
        return _switch(
            f"branch_{key}", key, lambda state: None if state.get(key) is None else str(state[key]), transforms
        )

    @staticmethod
    def accumulate(key: str, *, into: str | None = None) -> STransform:
        """Append the value of `key` to a list, unless it is absent or `None`.

        Args:
            key: The key to read.
            into: The key of the list, by default `<key>_all`. The transform raises `TypeError` if it is not a list.
        """
        return _append_transform("accumulate", key, into or f"{key}_all", None)

    @staticmethod
    def counter(key: str, step: float = 1) -> STransform:
        """Add `step` to the value of `key`. An absent key counts as 0."""

        def change(state: State) -> Change:
            return Change({key: state.get(key, 0) + step})

        return _leaf(["counter", key], change, reads=[key], writes=[key], optional=[key])

    @staticmethod
    def history(key: str, max_size: int = 10) -> STransform:
        """Append the value of `key` to the list `<key>_history`, and keep only the latest `max_size` values.

        Raises:
            ValueError: `max_size` is less than 1.
        """
        if max_size < 1:
            raise ValueError(f"max_size takes a number from 1, not {max_size!r}.")
        return _append_transform("history", key, f"{key}_history", max_size)

    @staticmethod
    def validate(schema_cls: type, *, strict: bool = False) -> STransform:
        """Check the state against a class. The transform raises `ValueError` if it does not fit.

        Args:
            schema_cls: A pydantic model, a dataclass, or another class whose constructor takes the keys.
            strict: Do not convert values, so that `"1"` is not accepted for an `int`.
        """

        def change(state: State) -> Change:
            try:
                shapes.check(schema_cls, copied(dict(state)), strict=strict)
            except Exception as error:
                raise CheckError(f"The state does not fit {schema_cls.__name__}: {error}") from error
            return Change()

        return _leaf(["validate", schema_cls.__name__], change, reads=None, calls_user=True)

    @staticmethod
    def require(*keys: str) -> STransform:
        """Check the state. The transform raises `ValueError` unless each of `keys` is present and true."""

        def change(state: State) -> Change:
            if missing := [key for key in keys if not state.get(key)]:
                raise CheckError(f"Required state keys are missing or empty: {_quote_keys(missing)}.")
            return Change()

        return _leaf(["require", *_check_keys(keys)], change, reads=keys)

    @staticmethod
    def flatten(key: str, separator: str = ".") -> STransform:
        """Copy the values in a nested dict to top-level keys: `{"a": {"b": 1}}` gives the key `a.b`.

        Args:
            key: The key of the dict. It is not part of the new keys. The transform raises `TypeError` if its value is
                not a dict.
            separator: The text that joins the parts of a new key.
        """

        def change(state: State) -> Change:
            if not isinstance(nested := state.get(key, {}), dict):
                raise TypeError(f"Cannot flatten {key!r}: it is a {type(nested).__name__}, not a dict.")
            return Change(dict(shapes.flattened(nested, separator)))

        return _leaf(["flatten", key], change, reads=[key], writes=None)

    @staticmethod
    def unflatten(separator: str = ".") -> STransform:
        """Turn each session key that contains `separator` into nested dicts: `a.b` becomes `{"a": {"b": ...}}`.

        Raises:
            ValueError: `separator` is empty. The transform also raises it if two keys lead to the same place.
        """
        if not separator:
            raise ValueError("The separator cannot be empty.")
        return _leaf(["unflatten"], lambda state: shapes.unflattened(state, separator), reads=None, writes=None)

    @staticmethod
    def zip(*keys: str, into: str = "zipped") -> STransform:
        """Pair up the items of the lists at `keys`, as the built-in `zip` does, and write the tuples to `into`."""

        def change(state: State) -> Change:
            return Change({into: list(builtins.zip(*(state.get(key, ()) for key in keys), strict=False))})

        return _leaf(["zip", *_check_keys(keys)], change, reads=keys, writes=[into])

    @staticmethod
    def to_ui(*keys: str, surface: str = "default") -> STransform:
        """Copy `keys` to the data of the A2UI `surface`. A pipeline also emits them as `ui_update` events."""
        return STransform._of(ui.ToUi(_check_keys(keys), surface))

    @staticmethod
    def from_ui(*keys: str, surface: str = "default") -> STransform:
        """Copy `keys` from the data of the A2UI `surface` to the state."""

        def change(state: State) -> Change:
            return Change({key: value for key, value in ui.surface_data(state, surface).items() if key in keys})

        source = [ui.data_key(surface)]  # Absent until the client has sent something.
        return _leaf(["from_ui", *_check_keys(keys)], change, reads=source, writes=keys, optional=source)

    @staticmethod
    def group_by(items_key: str, key_fn: Callable[[Any], Any], into: str) -> STransform:
        """Sort the items of a list into groups.

        Args:
            items_key: The key of the list.
            key_fn: Gets an item, and returns its group's name, which is converted with `str`.
            into: The key to write. It gets a dict from each group's name to the list of its items.
        """

        def change(state: State) -> Change:
            groups: dict[str, list[Any]] = {}
            for item in copied(state.get(items_key, ())):
                groups.setdefault(str(key_fn(item)), []).append(item)
            return Change({into: groups})

        return _leaf(["group_by", items_key], change, reads=[items_key], writes=[into], calls_user=True)


def _append_transform(factory: str, key: str, target: str, size: int | None) -> STransform:
    def change(state: State) -> Change:
        if not isinstance(items := state.get(target, []), list):
            raise TypeError(f"Cannot append to {target!r}: it is a {type(items).__name__}, not a list.")
        return Change({target: list(items) if state.get(key) is None else [*items, state[key]][-(size or 0) :]})

    return _leaf([factory, key], change, reads=[key, target], writes=[target], optional=[target])


def _check_keys(keys: Any) -> list[str]:
    if bad := [key for key in keys if not isinstance(key, str)]:
        raise TypeError(f"A state key is text, not {bad[0]!r}. Pass each key as an argument of its own.")
    return list(keys)


def _quote_keys(keys: list[str]) -> str:
    return ", ".join(map(repr, keys))
