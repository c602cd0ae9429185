"""The values in a context's changes, as JSON. Unlike a result, one may be an ordinary object, or be shared."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from .._codec import Json
from .._errors import UnstorableResultError
from .._values.decode import Decoder
from .._values.encode import KIND, Encoder
from .._values.missing import Missing
from . import kinds
from .credentials import holds_any, is_renewable
from .snapshot import Path


class ValueWriter(Encoder):
    """Writes the values of one record, in the order in which `ValueReader` will read them.

    Args:
        package: The package of the context's class.
        homes: Where a replay will find the objects that the context had already, by their ids.
        shared: The ids of the objects that have several paths.
        secrets: The text of the context's credentials.

    Attributes:
        left_out: The clients and credentials in the latest value, by name.
    """

    def __init__(
        self, package: str, homes: Mapping[int, Path], shared: Collection[int], secrets: Collection[str]
    ) -> None:
        super().__init__("the context")
        self.left_out: dict[str, object] = {}
        self.package, self._homes, self._shared, self._secrets = package, homes, shared, secrets
        self._earlier_objects = 0

    def begin_value(self) -> None:
        self.result.losses, self.left_out, self._earlier_objects = [], {}, len(self._objects)

    def forget_value(self) -> None:
        """Keep later values from referring to the latest one, which will not be stored."""
        while len(self._objects) > self._earlier_objects:
            self._objects.popitem()

    def write(self, value: Any, path: str) -> Json:
        if id(value) in self._homes:
            return {KIND: "home", "path": Encoder("a key").write(list(self._homes[id(value)]), "")}
        has_secret = isinstance(value, str) and holds_any(value, self._secrets)
        is_empty = value is None or (isinstance(value, str) and not value)
        if has_secret or (not is_empty and is_renewable(path.rpartition(".")[2], value, self.package)):
            self.left_out[path] = value
            return {KIND: "renewable", "path": path}
        return super().write(value, path)

    def _write_typed(self, value: Any, cls: type, path: str) -> Json:
        if kinds.is_ordinary(value, self.package):
            written: dict[str, Json] = {KIND: "ordinary", "class": self._name(cls)}
            self._objects[id(value)] = value, written
            parts = kinds.attributes(value).items()
            written["fields"] = {name: self.write(part, f"{path}.{name}") for name, part in parts}
            return written
        content = super()._write_typed(value, cls, path)
        if isinstance(value, kinds.CONTAINERS) and id(value) in self._shared:
            content = {KIND: "shared", "value": content}
            self._objects[id(value)] = value, content
        return content

    def _remade_by_class(self, value: Any, name: str, item: object, *, is_secret: bool) -> None:
        """Never rebuild a part through its class, which would store the whole object's JSON and its credentials."""


def _not_stored(name: str, stop: Callable[[Exception], None]) -> Missing:
    """Stands in for a client or a credential within a restored value. It can be shown, but any use stops the run."""

    def refuse(*_: object, **__: object) -> NoReturn:
        error = UnstorableResultError(
            f"This attempt needs `{name}`, which is a client or a credential, and so was not stored. Give the tool "
            'that sets it on_replay="rerun", if it only loads things, or keep the credential outside that value.'
        )
        stop(error)  # An SDK would show the model the error, and go on.
        raise error

    methods = {method: refuse for method, found in vars(Missing).items() if found is Missing._refuse}
    return type("NotStored", (Missing,), methods | {"__repr__": lambda _: "<not stored>"})("")  # type: ignore[no-any-return]


class ValueReader(Decoder):
    """Reads what `ValueWriter` wrote.

    Args:
        declared: The context's class.
        find: Gives the object at a path of the context.
        stop: Ends the attempt with an error.
    """

    def __init__(self, declared: type, find: Callable[[Path], object], stop: Callable[[Exception], None]) -> None:
        super().__init__(declared, keep_order=False)
        self._find, self._stop = find, stop

    def _read_typed(self, kind: str, written: Json) -> object:
        match kind:
            case "home":
                return self._find(tuple(self.read(written["path"])))
            case "renewable":
                return _not_stored(written["path"], self._stop)
            case "shared":
                value = self._objects[written.get("id", -1)] = self.read(written["value"])
                return value
            case "ordinary":
                made = self._objects[written.get("id", -1)] = object.__new__(self._class(written, object))
                for name, part in written["fields"].items():
                    kinds.set_attribute(made, name, self.read(part))
                return made
        return super()._read_typed(kind, written)
