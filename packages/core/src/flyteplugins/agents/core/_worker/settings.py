"""A worker's settings, which a launcher hands to the pods of its jobs through the store."""

from dataclasses import dataclass

from .._journal import launches
from .._journal.protocol import Store


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `Worker`, whose signature spells out the same defaults for its readers."""

    suspend_after: float = 30
    drain: float = 20
    max_attempts: int = 5

    async def keep(self, store: Store, task: str) -> None:
        # As text, since JSON has no infinity.
        await launches.keep_settings(store.records, task, {name: str(value) for name, value in vars(self).items()})

    @classmethod
    async def kept(cls, store: Store, task: str) -> "Settings":
        """Those of the launcher that started last, or the defaults if none has."""
        kept = vars(cls()) | await launches.settings(store.records, task)
        seconds = {name: float(kept[name]) for name in ("suspend_after", "drain")}
        return cls(**seconds, max_attempts=int(kept["max_attempts"]))
