"""Record one run's tool calls and other work as steps, along with the tokens that each uses."""

import copy
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic_ai import RunUsage

from flyteplugins.agents.core import Tokens
from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, Run

from . import _codec
from ._offered import OfferedTools

_logger = logging.getLogger("flyteplugins.agents")


@dataclass
class Step:
    """A step in progress. `counted` is the share of its `usage` that nested runs have already recorded."""

    steps: "Steps"
    usage: RunUsage
    counted: Tokens = field(default_factory=Tokens)


current_step: ContextVar[Step | None] = ContextVar("flyteplugins.agents.pydanticai.step", default=None)


def snapshot(usage: RunUsage) -> RunUsage:
    """Copy a usage counter. Each call does this twice, and `deepcopy` would be slow."""
    copied = object.__new__(type(usage))
    vars(copied).update(vars(usage))
    for name, part in vars(usage).items():
        if isinstance(part, (dict, list)):
            vars(copied)[name] = copy.deepcopy(part) if part else part.copy()
    return copied


class Steps:
    """The steps of one run. `usage` is the SDK's own counter, against which it checks the run's limits.

    Attributes:
        latest: The answer of the latest turn.
        offered: The names of the tools in its request.
        tools: How the current request's tools differ from those that it was recorded with.
        has_cancelled_stream: The caller has cut an answer short, so the run's result is not one that can be replayed.
    """

    def __init__(self, run: Run, usage: RunUsage) -> None:
        self.run = run
        self.latest: Answer | None = None
        self.offered: Collection[str] = ()
        self.tools = OfferedTools()
        self.has_cancelled_stream = False
        self._usage = usage
        self._enclosing = current_step.get()
        self._warned: set[str] = set()

    @property
    def in_step(self) -> bool:
        """Whether the current code is part of one of this run's steps already."""
        step = current_step.get()
        return step is not None and step.steps is self

    async def turn(self, prompt: Prompt, ask: Callable[[], Awaitable[Answer]]) -> Answer:
        answer = await self.run.branch().turn(prompt, ask)
        self.latest, self.offered = answer, prompt.tools
        self._report_to_enclosing_step(answer.tokens)
        return answer

    async def call(self, call: Call, execute: Callable[[], Awaitable[Outcome]], usage: RunUsage) -> Outcome:
        """Record `execute`, and what it adds to `usage`, which is the run's counter or a copy of it."""

        has_run = False

        async def measured() -> Outcome:
            nonlocal has_run
            has_run = True  # With on_replay="rerun", that happens in a replay too.
            step, before = Step(self, usage), snapshot(usage)
            token = current_step.set(step)
            try:
                outcome = await execute()
            finally:
                current_step.reset(token)
                spent = None if vars(usage) == vars(before) else usage - before
                if spent is not None and usage is not self._usage:
                    self._usage.incr(spent)
            if spent is None or not (counts := _codec.dump_usage(spent)):
                return outcome
            tokens = outcome.tokens + self._unrecorded_tokens(call, _codec.to_tokens(spent) - step.counted)
            return dataclasses.replace(outcome, tokens=tokens, extra={**(outcome.extra or {}), "usage": counts})

        branch = self.run.branch()
        outcome = await (branch.call if branch.asked_for(call.id) else branch.step)(call, measured)
        if counts := (outcome.extra or {}).get("usage"):
            spent = _codec.load_usage(counts)
            self._report_to_enclosing_step(_codec.to_tokens(spent))
            if not has_run:
                self._usage.incr(spent)
        return outcome

    def _report_to_enclosing_step(self, tokens: Tokens) -> None:
        if self._enclosing and self._enclosing.usage is self._usage:
            self._enclosing.counted += tokens

    def _unrecorded_tokens(self, call: Call, tokens: Tokens) -> Tokens:
        if tokens.requests <= 0:
            return Tokens()
        if self.run.options.durable and call.name not in self._warned:
            self._warned.add(call.name)
            _logger.warning(
                "%r ran an agent whose own steps are not recorded, so a crash in that call would repeat them. "
                "Give that agent capabilities=[FlyteDurability()].",
                call.name,
            )
        return tokens
