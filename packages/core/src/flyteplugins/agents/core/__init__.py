"""Flyte as the durable runtime under any agent SDK: what the adapters share."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:
    # The `flyte` command imports its plug-ins, and should not wait for the task runtime to do so.
    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("._api", __name__)
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
