"""Draws the plan of an agent from a seed: its tools, its hooks, and what its model asks for in each turn."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from .values import BEYOND_JSON, PLAIN, TYPED

Feature: TypeAlias = Literal[
    "block",  # A hook keeps a call from running.
    "rewrite",  # A hook changes a result before the model sees it.
    "stop",  # A hook ends the run after a call.
    "changing hooks",  # Those hooks decide differently when a retry asks them again.
    "guardrails",
    "output type",
    "sub-agent",
    "changing tools",  # Tools are offered for only a part of the run.
    "shell",  # The SDK has a shell tool of its own.
    "invalid arguments",  # The model sends a wrong type, or JSON that is cut off.
    "results beyond JSON",  # Tools return values such as a `Decimal`.
]

SHELL, SPECIALIST = "shell", "specialist"
HOOKS = {"block": "blocks it", "rewrite": "rewrites its result", "stop": "then stops the run"}
MISTAKES = ("an unknown tool", "a missing argument")
INVALID_ARGUMENTS = ("an argument of the wrong type", "cut-off arguments")


@dataclass
class ToolPlan:
    name: str
    result: str
    is_sync: bool = False
    offered: Literal["always", "until it has run", "once another tool has run"] = "always"


@dataclass
class CallPlan:
    """One call. Its argument starts with `label`, which is how a tool or a hook finds its plan."""

    tool: str
    label: str
    turn: int
    fails: Literal["", "with the SDK's error for the model", "with an exception"] = ""
    mistake: str = ""
    hook: Literal["", "block", "rewrite", "stop"] = ""

    def __str__(self) -> str:
        hook = self.hook and f"a hook {HOOKS[self.hook]}"
        notes = [self.mistake and f"with {self.mistake}", self.fails and f"fails {self.fails}", hook]
        return ", ".join(filter(None, [f"{self.tool}({self.label})", *notes]))


@dataclass
class AgentPlan:
    """An agent, and the script of its model.

    Attributes:
        hooks_change: Asked again about a turn that is over, the hooks decide the opposite. A budget check does that.
    """

    name: str
    tools: list[ToolPlan]
    turns: list[list[CallPlan]] = field(default_factory=list)
    specialist: "AgentPlan | None" = None
    has_hooks: bool = False
    hooks_change: bool = False
    guardrails: Literal["", "pass", "reject the input", "reject the output"] = ""
    output: Literal["text", "typed", "typed, and invalid at first"] = "text"

    @property
    def calls(self) -> list[CallPlan]:
        return [call for turn in self.turns for call in turn]

    def describe(self) -> Iterator[str]:
        hooks = "hooks that change their mind" if self.hooks_change else "hooks" if self.has_hooks else "no hooks"
        guardrails = f"guardrails that {self.guardrails}" if self.guardrails else "no guardrails"
        yield f"The agent `{self.name}` has {hooks} and {guardrails}. Its output is {self.output}."
        for tool in self.tools:
            kind = "sync" if tool.is_sync else "async"
            yield f"  The {kind} tool `{tool.name}` returns {tool.result}, and is offered {tool.offered}."
        for number, turn in enumerate(self.turns, 1):
            yield f"  Turn {number}: {'; '.join(map(str, turn))}"
        if self.specialist:
            yield from self.specialist.describe()


def draw_agent(rng: random.Random, features: Collection[Feature]) -> AgentPlan:
    """Draw an agent that uses only these features."""

    def uses(feature: Feature, chance: float) -> bool:
        return rng.random() < chance and feature in features

    plan = AgentPlan("support", _draw_tools(rng, features, "lookup", "reserve", "refund"))
    names = [tool.name for tool in plan.tools] + [SHELL] * (3 if uses("shell", 0.6) else 0)
    turns = [_draw_turn(rng, names) for _ in range(rng.randint(1, 3))]

    # Each of these calls has a turn to itself. Beside another call, even two bare runs could differ by their timing.
    def insert(call: CallPlan, earliest: int = 0) -> None:
        turns.insert(rng.randint(earliest, len(turns)), [call])

    if uses("changing tools", 0.4):
        plan.tools.append(ToolPlan("close", "text", offered="until it has run"))
        plan.tools.append(ToolPlan("survey", "text", offered="once another tool has run"))
        insert(CallPlan("close", "", 0))
    if uses("sub-agent", 0.3):
        plan.specialist = AgentPlan(SPECIALIST, _draw_tools(rng, features, "inspect_order"))
        plan.specialist.turns = _numbered(SPECIALIST, [_draw_turn(rng, ["inspect_order"])])
        insert(CallPlan(SPECIALIST, "", 0))
    if rng.random() < 0.3:
        mistakes = MISTAKES + (INVALID_ARGUMENTS if "invalid arguments" in features else ())
        insert(CallPlan("lookup", "", 0, mistake=rng.choice(mistakes)), earliest=1)
    if rng.random() < 0.15:
        insert(CallPlan("lookup", "", 0, fails="with an exception"), earliest=1)
    plan.turns = _numbered(plan.name, turns)

    ordinary = [call for call in plan.calls if call.tool in names and not (call.mistake or call.fails)]
    plan.has_hooks = rng.random() < 0.8
    if plan.has_hooks and ordinary:
        if uses("block", 0.5):
            rng.choice(ordinary).hook = "block"
        if uses("stop", 0.5):
            rng.choice(ordinary).hook = "stop"
        plan.hooks_change = uses("changing hooks", 0.4)
    if uses("guardrails", 0.4):
        plan.guardrails = rng.choice(["pass", "pass", "pass", "reject the input", "reject the output"])
    if uses("output type", 0.3) and not any(call.hook == "stop" for call in plan.calls):
        plan.output = rng.choice(["typed", "typed", "typed, and invalid at first"])
    if plan.has_hooks and (free := [call for call in ordinary if not call.hook]) and uses("rewrite", 0.6):
        rng.choice(free).hook = "rewrite"
    return plan


def _draw_tools(rng: random.Random, features: Collection[Feature], *names: str) -> list[ToolPlan]:
    typed = TYPED | (BEYOND_JSON if "results beyond JSON" in features else {})
    kinds = [typed if rng.random() < 0.6 else PLAIN for _ in names]
    return [ToolPlan(name, rng.choice([*kind]), rng.random() < 0.3) for name, kind in zip(names, kinds, strict=True)]


def _draw_turn(rng: random.Random, names: list[str]) -> list[CallPlan]:
    calls = [CallPlan(rng.choice(names), "", 0) for _ in range(rng.choice([1, 1, 2, 3]))]
    if rng.random() < 0.25 and calls[0].tool != SHELL:
        calls[0].fails = "with the SDK's error for the model"
    if rng.random() < 0.25:
        calls.append(rng.choice(calls))  # The same call twice, with the same argument.
    return calls


def _numbered(agent: str, turns: list[list[CallPlan]]) -> list[list[CallPlan]]:
    for number, turn in enumerate(turns, 1):
        for place, call in enumerate(turn, 1):
            call.label, call.turn = call.label or f"{agent}.{number}.{place}", number
    return turns
