"""One run of a generated agent: its attempts, and everything that can be seen of them."""

import asyncio
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..._generated.agent import Evidence, GeneratedAgent
from ..._generated.plan import AgentPlan
from ..._provider import Hangup
from ..._world import PROMPT, World
from .model import script_of


class Trial:
    """One run of a generated agent, in a world of its own."""

    def __init__(self, world: World, plan: AgentPlan, entry: str | None = None) -> None:
        self._entry = entry
        self.world, self._plan, self._evidence = world, plan, Evidence()
        self.steps: list[str] = []
        self.error: Exception | None = None
        self._ending: dict[str, object] = {}
        self._may_repeat = Counter[str]()
        self._handed_to_cancelled = set[str]()
        world.script = script_of(plan, world.driver, self._evidence)
        world.before_step = self.steps.append

    async def attempt(self, *, bare: bool = False) -> None:
        driver = self.world.driver
        agent = GeneratedAgent(self._plan, self._evidence, driver.model_error)
        keywords = driver.generated(agent)
        try:
            if bare and self._entry:
                output, native = await driver.run_bare_through(self._entry, PROMPT, keywords)
            elif bare:
                output, native = await driver.run_bare(PROMPT, keywords)
            elif self._entry:
                output, native = await driver.run_through(self._entry, PROMPT, {**keywords, "run_id": "order-42"})
            else:
                result = await self.world.run_with({**keywords, "run_id": "order-42"})
                output, native = result.output, result.native
        except Exception as error:  # noqa: BLE001 - the bare SDK raises too, and the two are compared
            self.error, self._ending = error, {"raised": type(error).__name__}
        else:
            self.error = None
            self._ending = {"output": repr(output), "state": driver.final_state(native)}
            if any(value is agent.context for value in keywords.values()):
                self._ending["context"] = repr(agent.context)

    async def kill(self, step: str, occurrence: int) -> None:
        """Make an attempt that crashes just before this occurrence of a step, which is a tool's name or "model"."""
        arrivals, turn_began = itertools.count(1), [0]

        def is_time(what: str) -> bool:
            if what == "model":
                turn_began[0] = len(self.world.executions)
            return what == step and next(arrivals) == occurrence

        self.world.crash_when(is_time)
        await self.world.crash(None, self._attempt_until_cancelled())
        # Calls that ran beside the crashed one may not have been recorded yet, and then they run again by design.
        self._may_repeat = self.executions(since=turn_began[0])

    async def cancel(self, step: str, occurrence: int) -> None:
        """As `kill`, but cancel the attempt as a timeout does. It keeps whatever it records while it unwinds."""
        arrivals, ended = itertools.count(1), threading.Event()
        self._handed_to_cancelled = self._evidence.handed
        attempt = asyncio.ensure_future(self._attempt_until_cancelled())
        plans = filter(None, [self._plan, self._plan.specialist])
        in_thread = any(tool.name == step and tool.is_sync for plan in plans for tool in plan.tools)

        def before_step(what: str) -> None:
            if what == step and next(arrivals) == occurrence:
                attempt.get_loop().call_soon_threadsafe(attempt.cancel)
                if not in_thread:  # A thread cannot be cancelled, so a sync tool goes on to act.
                    ended.wait()
                    raise Hangup

        self.world.before_step = before_step
        try:
            await asyncio.wait([attempt])
        finally:
            ended.set()
        assert attempt.cancelled(), f"The attempt was not cancelled: {attempt.exception() or self._ending}"
        if step != "model":  # Any call of this turn may have acted without being recorded.
            self._may_repeat = Counter(self._evidence.asked)

    async def _attempt_until_cancelled(self) -> None:
        attempt = asyncio.ensure_future(self.attempt())
        try:
            await asyncio.shield(attempt)
        finally:
            # An SDK may hand its hooks an error text for each call that it cancels. No uncrashed run has those.
            self._evidence.handed = set(self._evidence.handed)
            attempt.cancel()
            await attempt

    async def replay(self) -> None:
        self._evidence.turn = sys.maxsize
        await self.attempt()

    def executions(self, since: int = 0) -> Counter[str]:
        return Counter(f"{execution.tool}({execution.args['order']})" for execution in self.world.executions[since:])

    def seen(self, comparable: Callable[[dict[str, Any]], object], other: "Trial") -> dict[str, object]:
        """Everything to compare with the `other` trial. A repeat that the crash allows is left out."""
        provider, executions = self.world.provider, self.executions()
        repeated = (executions - other.executions()) & self._may_repeat
        # A call can finish while its attempt unwinds, and a hook that is part of the call does not run again.
        handed = self._evidence.handed | (self._handed_to_cancelled & other._evidence.handed)
        return {
            "executions": sorted((executions - repeated).elements()),
            **self._ending,
            "handed to hooks": sorted(handed),
            "refused by the provider": provider.refused,
            "requests": [comparable(exchange.body) for exchange in provider.answered],
        }
