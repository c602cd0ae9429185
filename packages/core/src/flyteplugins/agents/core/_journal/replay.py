"""A store that only replays: `FLYTE_AGENTS_STORE=replay://FOLDER`."""

from pathlib import Path

from .._errors import DriftError
from .._events import AgentEvent
from .sqlite import SqliteJournal

SCHEME = "replay://"


class ReplayJournal(SqliteJournal):
    """A local journal on which no step may run live, and in which every outermost run is the one run that it holds.

    Attributes:
        events: All that the runs on this store have emitted.
        differences: The errors with which they were stopped, even if the program caught them.
    """

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self.run_id = ""
        self.events: list[AgentEvent] = []
        self.differences: list[DriftError] = []
