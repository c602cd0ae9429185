"""The resource limits of code mode."""

from dataclasses import dataclass

from .._errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class CodeLimits:
    """The limits on each snippet in code mode. Pass an instance as `code_mode=` to change them.

    A snippet that exceeds a limit is stopped, and the model is told why.

    Attributes:
        seconds: The longest that a snippet may compute, and separately the longest that it may sleep. Time spent in
            tools does not count.
        memory: The most memory that it may use, in bytes.
        calls: The most tool calls, sleeps and clock readings that it may make, in total.
        at_once: The most tool calls that run concurrently. Further calls wait for their turn.
        output: The most characters that it may print. The same limit applies to its result, and to the arguments of
            each call.

    Raises:
        ConfigError: A limit is not a positive number.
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
