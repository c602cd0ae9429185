"""What a hook decided. The hook runs again in each attempt, but its first decision is the one that counts."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._codec import Json
from .._errors import drift_error
from .._records.entries import Value
from .._records.paths import StepPath
from .._text import logger, printable
from .._values.packed import pack, unpack
from .attempt import Attempt

_UNSTORABLE = "$unstorable"


class Decision(NamedTuple):
    """`action` says in words what a hook did, such as "skip the call". `value` is what it takes to do that again."""

    action: str = "go on"
    value: Json = None

    @classmethod
    def giving(cls, action: str, result: object) -> "Decision":
        """The decision of a hook that gave a Python value of its own, which `result` rebuilds."""
        try:
            return cls(action, pack(result, f"the value with which a hook decided to {action}"))
        except (TypeError, ValueError, RecursionError):  # A replay needs it only if the hook changes its mind.
            return cls(action, {_UNSTORABLE: type(result).__qualname__})

    @property
    def goes_on(self) -> bool:
        """Whether the hook changed nothing."""
        return self == Decision()

    def result(self) -> Any:
        """Return the value that `giving` was given."""
        if isinstance(self.value, dict) and self.value.keys() == {_UNSTORABLE}:
            raise drift_error(
                f"A hook decided to {self.action} with a `{self.value[_UNSTORABLE]}`, which could not be stored, and "
                "now decides otherwise.",
                'Make it decide as it did, or pass on_drift="rerun" to go on with its new decision.',
            )
        return unpack(self.value)


class DecisionPoint:
    """One occasion on which a run's hooks can decide something.

    Args:
        attempt: The current attempt.
        path: Where the decision is recorded, or `None` if it is not.
        hook: The name of the hook, for messages.
        may_prevent: Whether the step that follows is yet to happen, so that a hook that allowed it may now stop it.
        has_happened: Whether that step has a result, in which case no hook can have prevented it.
    """

    def __init__(
        self,
        attempt: Attempt,
        path: StepPath | None,
        hook: str,
        *,
        may_prevent: bool = False,
        has_happened: Callable[[], bool] = lambda: False,
    ) -> None:
        self._attempt = attempt
        self._path = path if attempt.options.durable else None
        self._hook = hook
        self._may_prevent = may_prevent
        self.has_happened = has_happened

    @property
    def recorded(self) -> Decision | None:
        entry = self._attempt.state.step(self._path).result if self._path else None
        return Decision(*entry.value) if isinstance(entry, Value) else None

    async def settle(self, now: Decision, *, record: bool = True) -> Decision:
        """Return the decision that counts: the recorded one, or else `now`, once that is durable.

        With `on_drift="rerun"`, `now` replaces the recorded one. Pass `record=False` where no hook was asked, which
        saves writing that none changed anything.
        """
        first = self.recorded or (Decision() if self.has_happened() else None)
        if first == now:
            return now
        if first is None and now.goes_on and not record:
            return now
        if first is None or self._attempt.options.on_drift == "rerun" or (first.goes_on and self._may_prevent):
            await self._write(now)
            return now
        if first.action != now.action:
            logger.warning(
                'In run %r, %s decided to %s, and would now %s. The first decision stands, unless on_drift="rerun".',
                *map(printable, (self._attempt.run_id, self._hook, first.action, now.action)),
            )
        return first

    async def _write(self, decision: Decision) -> None:
        if self._path:
            self._attempt.check()
            generation = self._attempt.state.step(self._path).generation + (self.recorded is not None)
            await self._attempt.write(Value(path=self._path, generation=generation, value=list(decision)))
