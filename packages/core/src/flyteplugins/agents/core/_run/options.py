"""The keywords that decide how a run is recorded."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

from .._errors import ConfigError

OnDrift: TypeAlias = Literal["continue", "raise", "rerun"]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords of `run_agent` that mean the same under every SDK."""

    durable: bool = True
    observability: bool = True
    run_id: str | None = None
    on_drift: OnDrift = "continue"

    def __post_init__(self) -> None:
        for name in ("durable", "observability"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name}= takes True or False, not {getattr(self, name)!r}.")
        if self.on_drift not in get_args(OnDrift):
            raise ConfigError(f'on_drift= takes "continue", "raise" or "rerun", not {self.on_drift!r}.')
        if self.run_id is None:
            return
        if not (isinstance(self.run_id, str) and self.run_id.strip() and self.run_id.isprintable()):
            raise ConfigError(f'run_id= takes printable text such as "order-42", not {self.run_id!r}.')
        if not self.durable:
            raise ConfigError("run_id= names a recorded run, and durable=False records nothing. Drop one of the two.")

    def for_sub_agent(self) -> "RunOptions":
        """The options of a run that the SDK starts within one of this run's tool calls."""
        return replace(self, run_id=None)
