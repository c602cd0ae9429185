"""How much one snippet may use."""

from dataclasses import dataclass

from .._errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class CodeLimits:
    """Pass this as `code_mode=` to change a limit. A snippet that exceeds one ends, and the model is told.

    Attributes:
        seconds: For computing, and again for sleeping. Time spent in tools does not count.
        memory: In bytes.
        calls: Tool calls, sleeps and readings of the clock.
        at_once: Tool calls that run side by side. Further ones wait.
        output: Characters printed, and again in the result, and in the arguments of each call.
    """

    seconds: float = 30
    memory: int = 256 * 2**20
    calls: int = 10_000
    at_once: int = 64
    output: int = 2**20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in ((int, float) if name == "seconds" else (int,)) or not 0 < value < 2**63:
                raise ConfigError(f"CodeLimits({name}=) takes a number above 0, not {value!r}.")
