"""The user's code of a generated agent, in terms that fit any SDK."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import _ledger
from .plan import SHELL, AgentPlan, CallPlan, ToolPlan
from .values import RESULTS, Summary


@dataclass
class Evidence:
    """What the user's code has seen, over all the attempts of one run.

    Attributes:
        handed: Each value that a hook or a guardrail was given. It is a set, because those run again in a retry.
            An agent keeps the set that it started with, so replacing it cuts off an attempt that has crashed.
        ran: The names of the tools that have acted, as a database would know them.
        turn: The latest turn that the model has answered.
        asked: The calls that the model asked for last.
    """

    handed: set[str] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    turn: int = 0
    asked: list[str] = field(default_factory=list)


@dataclass
class Context:
    """The object for `context=` or `deps=`. Hooks add to `seen`."""

    customer: str = "north"
    seen: list[str] = field(default_factory=list)


class GeneratedAgent:
    """The parts of a random agent, which `Driver.generated` puts together with its SDK. Each attempt gets a new one.

    Attributes:
        tools: Plain functions, sync or async, of one argument: `order`.
        specialist: An agent to offer as a tool, which `Driver.ask_specialist` calls.
        output_type: A Pydantic model, or `None` for text.
        context: The object to pass as the run's context, if the SDK has one.
        has_hooks: Whether to call `blocks` before each tool call, and `observe`, `rewrites` and `stops` after it.
        has_guardrails: Whether to call `rejects` on the input and on the output.
        has_shell: Whether the agent needs the SDK's own shell tool, which `Driver.run_command` calls.
    """

    def __init__(self, plan: AgentPlan, evidence: Evidence, model_error: Callable[[str], Exception]) -> None:
        self._plan, self._evidence, self._model_error = plan, evidence, model_error
        self._handed = evidence.handed
        self.name = plan.name
        self.instructions = instructions_of(plan)
        self.tools = [self._function(tool) for tool in plan.tools]
        self.specialist = plan.specialist and GeneratedAgent(plan.specialist, evidence, model_error)
        self.output_type = None if plan.output == "text" else Summary
        self.context = Context()
        self.has_hooks = plan.has_hooks
        self.has_guardrails = bool(plan.guardrails)
        self.has_shell = any(call.tool == SHELL for call in plan.calls)

    def offers(self, tool: str) -> bool:
        """Whether the model should be offered this tool now."""
        offered, ran = next(item.offered for item in self._plan.tools if item.name == tool), self._evidence.ran
        return offered == "always" or (tool not in ran if offered == "until it has run" else bool(ran))

    def blocks(self, args: object) -> bool:
        """Whether to keep the call with these arguments, as a dict or as JSON text, from running."""
        return self._decides("block", args)

    def rewrites(self, args: object) -> bool:
        """Whether to change the result of the call with these arguments, before the model sees it."""
        return self._decides("rewrite", args)

    def stops(self, args: object) -> bool:
        """Whether to end the run, now that the call with these arguments has returned."""
        return self._decides("stop", args)

    def rejects(self, what: str, value: object) -> bool:
        """Whether the guardrail for `what`, which is "input" or "output", rejects this value."""
        self._handed.add(f"the {what}: {value!r}")
        return self._plan.guardrails == f"reject the {what}"

    def observe(self, args: object, result: object) -> None:
        """Note the result that the SDK gave a hook for the call with these arguments."""
        if call := self._call(args):
            self._handed.add(f"the result of {call.label}: {result!r}")
            self.context.seen = sorted({*self.context.seen, call.label})

    def _call(self, args: object) -> CallPlan | None:
        return next((call for call in self._plan.calls if f"{call.label}/" in str(args)), None)

    def _decides(self, hook: str, args: object) -> bool:
        if not (call := self._call(args)):
            return False
        changed = self._plan.hooks_change and call.turn < self._evidence.turn
        return (call.hook == hook) != changed

    def _function(self, tool: ToolPlan) -> Callable[..., Any]:
        declared, make = RESULTS[tool.result]

        def finish(order: str) -> object:
            self._evidence.ran.add(tool.name)
            if (call := self._call(order)) and call.fails:
                kind = LookupError if call.fails == "with an exception" else self._model_error
                raise kind(f"There is no order {order}.")
            return make(order)

        def sync_tool(order: str) -> object:
            _ledger.act(tool.name, order=order)
            return finish(order)

        async def async_tool(order: str) -> object:
            await _ledger.act_async(tool.name, order=order)
            return finish(order)

        function = sync_tool if tool.is_sync else async_tool
        return named(function, tool.name, {"return": declared})


def instructions_of(plan: AgentPlan) -> str:
    return f"You are the generated {plan.name} agent."


def named(function: Callable[..., Any], name: str, annotations: Mapping[str, Any]) -> Callable[..., Any]:
    """Give a new function the name, docstring and annotations from which an SDK makes its tool."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Run {name} on an order."
    function.__annotations__ |= annotations
    return function
