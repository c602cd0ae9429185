"""The behaviour that every adapter shows, tested through its real SDK."""

from .crashes import Crashes
from .drift import Drift
from .errors import Errors
from .identity import Identity
from .running import Running
from .tools import Tools


class ConformanceSuite(Running, Crashes, Identity, Drift, Tools, Errors):
    """Subclass this as `Test...` in an adapter's tests, and set `driver`."""
