"""One agent run, and the marks by which each of its steps is recognised wherever it turns up.

A turn says `(turn job/agent/2~nonce)`. A call's `order` is `job/agent/2/0~nonce`: its slot, then a nonce that is new
each time that the model is asked. A tool returns the receipt `<order#attempt>`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from flyteplugins.agents.core.testing import Conversation

KINDS = ("core", "openai", "claude", "pydanticai", "adk")
SHAPES = ("sub-agent", "code mode", "handoff", "MCP server", "pipeline", "migration")
TRANSPORTS = ("MCP over HTTP", "MCP over stdio")
HOSTS = ("script", "Flyte task", "worker")
STORES = ("SQLite", "folder store", "S3")
APPROVERS = ("callback", "operator", "suspension")

SPECIALIST = "You are the specialist for refunds."
TOOLS = ("lookup", "reserve", "fetch", "decline", "refund", "cancel")
GATED, DENIED = ("refund", "cancel"), "cancel"
UNSAFE = ("reserve", "refund")
PIPELINE_STEPS = 3

TURN = re.compile(r"\(turn ([\w/-]+)~\w+\)")
TURN_OF_ORDER = re.compile(r'"order": "([\w/-]+)/\d+~')
RECEIPT = re.compile(r"<([\w/-]+~\w+)#\d+>")


def slot_of(order: str) -> str:
    return order.partition("~")[0]


def receipts(text: str) -> list[str]:
    return [found[0] for found in RECEIPT.finditer(text)]


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to run, and how.

    Attributes:
        turns: The tools that each agent calls in each turn. In code mode, a turn's calls are one snippet.
        entry: `run_agent`, `stream_agent`, or one of the SDK's own entry points.
        stdio: Its MCP server is reached over stdio, and not over HTTP.
        unsafe: The tools in `UNSAFE` are not retry-safe.
        budget: The run stops after this many turns, and then gets a budget that is just enough.
        folder: The tools write to a file, in a folder that the run records.
        cancelled: The run is cancelled while it is in the tool `stall`.
        power_cuts: Some of its kills are power cuts.
    """

    name: str
    kind: str
    turns: dict[str, list[list[str]]] = field(default_factory=dict)
    shape: str = "sub-agent"
    entry: str = "run_agent"
    host: str = "script"
    store: str = "SQLite"
    approver: str = "callback"
    memory_key: str | None = None
    stdio: bool = False
    unsafe: bool = False
    budget: int | None = None
    folder: bool = False
    cancelled: bool = False
    power_cuts: bool = False

    @property
    def features(self) -> list[str]:
        """The rows of the report in which this job counts."""
        optional = {
            "stream_agent": self.entry == "stream_agent",
            f"{self.kind}: {self.entry}": self.has_own_entry,
            self.approver: any(tool in GATED for _, tool in self.calls()),
            TRANSPORTS[self.stdio]: self.shape == "MCP server",
            "memory": self.memory_key,
            "retry_safe=False": self.unsafe,
            "budget": self.budget,
            "folder": self.folder,
            "cancelling": self.cancelled,
        }
        return [self.kind, self.shape, self.host, self.store, *(name for name, has in optional.items() if has)]

    @property
    def has_own_entry(self) -> bool:
        return self.entry not in ("run_agent", "stream_agent")

    @property
    def prompt(self) -> str:
        return f"Settle [{self.name}]."

    @property
    def last_turn(self) -> str:
        agent = "specialist" if self.shape == "handoff" else "support"
        return f"{self.name}/{agent}/{len(self.turns.get(agent, ())) + 1}"

    @property
    def total_turns(self) -> int:
        """After a handoff, the first agent gives no answer."""
        return sum(len(turns) + 1 for turns in self.turns.values()) - (self.shape == "handoff")

    @property
    def pipeline_slots(self) -> list[str]:
        """The pipeline's function steps, which no turn asks for."""
        return [f"{self.name}/pipeline/{index}" for index in range(PIPELINE_STEPS) if self.shape == "pipeline"]

    def to_be_cancelled(self) -> Self:
        first, second, *rest = self.turns["support"]
        return replace(self, turns=self.turns | {"support": [first, [*second, "stall"], *rest]}, cancelled=True)

    def calls(self) -> list[tuple[str, str]]:
        """Each call's slot and tool, in the order in which the answer reports them."""
        return [*self._calls_of("support"), *((slot, "lookup") for slot in self.pipeline_slots)]

    def _calls_of(self, agent: str) -> Iterator[tuple[str, str]]:
        for number, tools in enumerate(self.turns.get(agent, ()), 1):
            for index, tool in enumerate(tools):
                slot = f"{self.name}/{agent}/{number}/{index}"
                yield from self._calls_of(tool) if tool in self.turns else [(slot, tool)]

    def is_in_answer(self, slot: str) -> bool:
        """Not every SDK shows the specialist what happened before a handoff."""
        return self.shape != "handoff" or "/specialist/" in slot

    def is_unsafe(self, tool: str) -> bool:
        return self.unsafe and tool in UNSAFE

    def turn_of(self, conversation: Conversation) -> str:
        if SPECIALIST not in conversation.instructions:
            return f"{self.name}/support/{conversation.turn}"
        # The specialist has one turn of calls. After a handoff, its history may have the other agent's turns too.
        own = f"{self.name}/specialist/"
        has_called = any(str(result.args.get("order")).startswith(own) for result in conversation.results)
        return f"{own}{1 + has_called}"

    def shown(self, conversation: Conversation) -> list[str]:
        """This run's receipts in a request. Those of earlier runs come from memory."""
        found = (receipt for result in conversation.results for receipt in receipts(result.text))
        return [receipt for receipt in found if receipt.startswith(f"<{self.name}/")]
