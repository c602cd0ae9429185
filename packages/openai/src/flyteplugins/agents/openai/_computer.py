"""Record each action of a computer tool as a step."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from agents import AsyncComputer, Computer, ComputerProvider, ComputerTool, RunContextWrapper
from agents.tool import ComputerToolSafetyCheckData

from flyteplugins.agents.core.adapter import Call, Outcome, to_json

from ._hooks import resolved
from ._turns import Turns

logger = logging.getLogger("flyteplugins.agents")

_ACTIONS = ("click", "double_click", "drag", "keypress", "move", "screenshot", "scroll", "type", "wait")


def recording_copy(tool: ComputerTool[Any], turns: Turns, original: Callable[[Any], Any]) -> ComputerTool[Any]:
    given: Any = tool.computer

    async def create(*, run_context: RunContextWrapper[Any]) -> object:
        made = await resolved(getattr(given, "create", given)(run_context=run_context))
        return _recorded(made, turns) if isinstance(made, Computer | AsyncComputer) else made

    async def dispose(*, run_context: RunContextWrapper[Any], computer: Any) -> None:
        if getattr(given, "dispose", None):
            await resolved(given.dispose(run_context=run_context, computer=computer.recorder.computer))

    async def on_safety_check(data: ComputerToolSafetyCheckData) -> bool:
        async def ask() -> bool:
            assert tool.on_safety_check
            return bool(await resolved(tool.on_safety_check(dataclasses.replace(data, agent=original(data.agent)))))

        return bool(await turns.run.once(f"safety check {data.tool_call.call_id} {data.safety_check.id}", ask))

    is_instance = isinstance(given, Computer | AsyncComputer)
    computer = _recorded(given, turns) if is_instance else ComputerProvider[Any](create, dispose)
    return dataclasses.replace(tool, computer=computer, on_safety_check=tool.on_safety_check and on_safety_check)


def _recorded(computer: Computer | AsyncComputer, turns: Turns) -> AsyncComputer:
    """Return a computer with the same signatures, from which the SDK learns what keywords it may pass."""
    recorder = _Recorder(computer, turns)
    members: dict[str, object] = {name: staticmethod(recorder.action(name)) for name in _ACTIONS}
    members |= {name: property(lambda _, name=name: getattr(computer, name)) for name in ("environment", "dimensions")}  # type: ignore[misc]
    made: AsyncComputer = type("RecordedComputer", (AsyncComputer,), {**members, "recorder": recorder})()
    return made


class _Recorder:
    def __init__(self, computer: Computer | AsyncComputer, turns: Turns) -> None:
        self.computer = computer
        self._turns = turns
        self._has_skipped = False

    def action(self, name: str) -> Callable[..., Awaitable[object]]:
        method = getattr(self.computer, name)

        @functools.wraps(method)
        async def act(*args: object, **keywords: object) -> object:
            async def execute() -> Outcome:
                self._warn_if_resumed()
                result = await resolved(method(*args, **keywords))
                # A screenshot is for the model alone. As `extra`, it stays whole and out of the events.
                return Outcome(value=None, extra=result if name == "screenshot" else None)

            await self._turns.wait_for_guardrails()
            call = Call("", f"computer_{name}", to_json(inspect.signature(method).bind(*args, **keywords).arguments))
            outcome = await self._turns.run.branch().step(call, execute)
            self._has_skipped |= outcome.replayed and name not in ("screenshot", "wait")
            return outcome.extra

        return act

    def _warn_if_resumed(self) -> None:
        if self._has_skipped:
            self._has_skipped = False
            logger.warning(
                "Run %r goes on with a computer on which its earlier actions are not repeated. If that computer did "
                "not outlive the earlier attempt, its screen is not the one that the model saw last.",
                self._turns.run.id,
            )
