"""The behaviour that every adapter shows, tested through its real SDK."""

from .approval import Approval
from .binding import Binding
from .code import Code
from .crashes import Crashes
from .delegation import Delegation
from .deploys import Deploys
from .drift import Drift
from .entries import Entries
from .errors import Errors
from .folders import Folders
from .forking import Forking
from .generated import Generated
from .identity import Identity
from .jobs import Jobs
from .mcp import Mcp
from .media import Media
from .memory import Memories
from .running import Running
from .spending import Spending
from .state import State
from .streaming import Streaming
from .suspension import Suspension
from .timeouts import Timeouts
from .tools import Tools


class ConformanceSuite(
    Running,
    Crashes,
    Identity,
    Drift,
    Deploys,
    Tools,
    Errors,
    Timeouts,
    Streaming,
    Delegation,
    Mcp,
    Media,
    Binding,
    State,
    Approval,
    Jobs,
    Suspension,
    Spending,
    Memories,
    Code,
    Forking,
    Folders,
    Generated,
    Entries,
):
    """Subclass this as `Test...` in an adapter's tests, and set `driver`."""
