"""The values in a context's changes, as JSON. Unlike a result, one may be an ordinary object, or be shared."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._codec import Json
from .._digests import is_credential
from .._values import classes
from .._values.decode import Decoder
from .._values.encode import KIND, Encoder
from .._values.missing import Missing
from . import kinds
from .snapshot import Path

_LOGIN = re.compile(r"auth(?!or)|login|credential|tokens", re.IGNORECASE)
_LOGIN_STATUS = re.compile(r"expir|valid|refresh|renew|connected|logged|authenticated|authori[sz]ed", re.IGNORECASE)


def is_renewable(name: object, value: object) -> bool:
    """Whether a field holds a client or a credential. Those are never stored, and a resume goes on without them."""
    if isinstance(value, classes.SECRETS) or kinds.is_client(value):
        return True
    return isinstance(name, str) and is_credential(name)


def is_login(name: object) -> bool:
    """Whether a field's name says that a value with a credential in it is worthless without that credential."""
    return isinstance(name, str) and bool(_LOGIN.search(name))


def is_login_status(name: object) -> bool:
    """Whether a field says how long a login lasts, or that there is one. That is false without its credential."""
    return isinstance(name, str) and bool(_LOGIN_STATUS.search(name))


class ValueWriter(Encoder):
    """Writes the values of one record, in the order in which `ValueReader` will read them.

    Args:
        package: The package of the context's class.
        homes: The paths of the objects that the record leaves where they are, by the objects' ids.
        shared: The ids of the objects that have several paths.

    Attributes:
        left_out: The paths of the clients and credentials in the latest value.
    """

    def __init__(self, package: str, homes: Mapping[int, Path], shared: Collection[int]) -> None:
        super().__init__("the context")
        self.left_out: list[str] = []
        self._package, self._homes, self._shared = package, homes, shared
        self._earlier_objects = 0

    def begin_value(self) -> None:
        self.result.losses, self.left_out, self._earlier_objects = [], [], len(self._objects)

    def forget_value(self) -> None:
        """Keep later values from referring to the latest one, which will not be stored."""
        while len(self._objects) > self._earlier_objects:
            self._objects.popitem()

    def write(self, value: Any, path: str) -> Json:
        if id(value) in self._homes:
            return {KIND: "home", "path": Encoder("a key").write(list(self._homes[id(value)]), "")}
        if value is not None and is_renewable(path.rpartition(".")[2], value):
            self.left_out.append(path)
            secret = isinstance(value, classes.SECRETS) and Encoder("the context").write(value, path)
            return {KIND: "renewable", "path": path, "secret": secret}
        return super().write(value, path)

    def _write_typed(self, value: Any, cls: type, path: str) -> Json:
        if kinds.is_ordinary(value, self._package):
            written: dict[str, Json] = {KIND: "ordinary", "class": self._name(cls)}
            self._objects[id(value)] = value, written
            written["fields"] = {
                name: self.write(part, f"{path}.{name}") for name, part in kinds.attributes(value).items()
            }
            return written
        content = super()._write_typed(value, cls, path)
        if isinstance(value, kinds.CONTAINERS) and id(value) in self._shared:
            content = {KIND: "shared", "value": content}
            self._objects[id(value)] = value, content
        return content

    def _remade_by_class(self, value: Any, name: str, item: object, *, is_secret: bool) -> None:
        """Never: that would store the JSON of the whole object, with its credentials."""


class NotStored(Missing):
    """Stands in for a client or a credential within a restored value. It can be printed, but not used."""

    def __repr__(self) -> str:  # type: ignore[override]
        return "<not stored>"


class ValueReader(Decoder):
    """Reads what `ValueWriter` wrote.

    Args:
        declared: The context's class.
        find: Gives the object at a path of the context.

    Attributes:
        present: Gives the client or credential that the context has now, by its name within the value being read.
    """

    def __init__(self, declared: type, find: Callable[[Path], object]) -> None:
        super().__init__(declared, keep_order=False)
        self.present: Callable[[str], object] = lambda _: None
        self._find = find

    def _read_typed(self, kind: str, written: Json) -> object:
        match kind:
            case "home":
                return self._find(tuple(self.read(written["path"])))
            case "renewable":
                if (present := self.present(written["path"])) is not None:
                    return present
                problem = f"`{written['path']}` is a client or a credential, so it is not stored."
                return self.read(written["secret"]) if written["secret"] else NotStored(problem)
            case "shared":
                value = self._objects[written.get("id", -1)] = self.read(written["value"])
                return value
            case "ordinary":
                made = self._objects[written.get("id", -1)] = object.__new__(self._class(written, object))
                for name, part in written["fields"].items():
                    kinds.set_attribute(made, name, self.read(part))
                return made
        return super()._read_typed(kind, written)
