"""Copies state keys to and from the data model of an A2UI surface."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._codec import Json, jsonable
from .._errors import ConfigError
from .._values.shape import shown
from .change import Change, State
from .nodes import Leaf

_VERSION = "v0.9"


def data_key(surface: str) -> str:
    """Return the state key that holds a surface's data."""
    return f"_a2ui_data_{surface}"


def surface_data(state: State, surface: str) -> dict[str, Any]:
    return dict(state.get(data_key(surface)) or {})


class ToUi(Leaf):
    def __init__(self, keys: Sequence[str], surface: str) -> None:
        def change(state: State) -> Change:
            values = {key: state[key] for key in keys if key in state}
            return Change({data_key(surface): surface_data(state, surface) | values})

        super().__init__(["to_ui", *keys], change, reads=keys, writes=[data_key(surface)])
        self._keys = keys
        self._surface = surface

    def messages(self, state: State) -> Iterator[Json]:
        """Yield one update message for each key, so that the rest of the client's data model stays as it is."""
        for key in self._keys:
            if key in state:
                path = "/" + key.replace("~", "~0").replace("/", "~1")
                update = {"surfaceId": self._surface, "path": path, "value": shown(state[key])}
                yield {"version": _VERSION, "updateDataModel": update}


def from_client(model: object) -> dict[str, Any]:
    """Convert the data model that a client sent into state keys. Raises `ConfigError` if it is malformed."""
    model = jsonable(model)
    surfaces = model.get("surfaces") if isinstance(model, Mapping) else None
    if not (isinstance(surfaces, Mapping) and all(isinstance(data, Mapping) for data in surfaces.values())):
        raise ConfigError('ui= takes the client\'s data model: {"surfaces": {"default": {"key": ...}}}.')
    return {data_key(surface): data for surface, data in surfaces.items()}
