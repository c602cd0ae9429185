"""One agent run: what its model asks for, and the marks by which each step is recognised wherever it turns up.

A turn says `(turn job/agent/2~nonce)`. A call's `order` is `job/agent/2/0~nonce`: its slot, then a nonce that is new
each time that the model is asked. A tool returns the receipt `<order#attempt>`.
"""

import random
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from flyteplugins.agents.core.testing import Call, Conversation, Reply

KINDS = ("core", "openai", "claude", "pydanticai", "adk")
SPECIALIST = "You are the specialist for refunds."
TOOLS = ("lookup", "reserve", "fetch", "decline", "refund", "cancel")
GATED, DENIED = ("refund", "cancel"), "cancel"
UNSAFE = ("reserve", "refund")  # Under a worker, these are not retry-safe.

TURN = re.compile(r"\(turn ([\w/-]+)~\w+\)")
RECEIPT = re.compile(r"<([\w/-]+~\w+)#\d+>")

_SNIPPET = """\
import asyncio, random, time
async def settled(call):
    try:
        return (await call)[:100]
    except RuntimeError as error:
        return str(error)
def order(slot):
    return f"{{slot}}~{nonce}_{{random.randrange(10**6)}}_{{int(time.time() * 1000)}}"
[await settled({first}), await asyncio.gather({rest})]
"""


def slot_of(order: str) -> str:
    return order.partition("~")[0]


def receipts(text: str) -> list[str]:
    return [found[0] for found in RECEIPT.finditer(text)]


@dataclass(frozen=True, kw_only=True)
class Job:
    """`turns` lists the tools that each agent calls in each turn. In code mode, a turn's calls are one snippet."""

    name: str
    kind: str
    memory_key: str
    turns: dict[str, list[list[str]]]
    code_mode: bool
    in_task: bool
    streamed: bool
    callback: bool

    @classmethod
    def drawn(cls, rng: random.Random, name: str, kind: str, memory_key: str) -> Self:
        def turn() -> list[str]:
            return rng.choices(TOOLS, k=rng.randint(2, 3))

        code_mode = rng.random() < 0.35
        turns = {"support": [turn(), [*turn(), "refund"]]}
        if not code_mode:
            rng.choice(turns["support"]).insert(rng.randint(0, 2), "specialist")
            turns["specialist"] = [turn()]
        in_task, streamed, callback = (rng.random() < 0.5 for _ in range(3))
        return cls(
            name=name,
            kind=kind,
            memory_key=memory_key,
            turns=turns,
            code_mode=code_mode,
            in_task=in_task,
            streamed=streamed,
            callback=callback,
        )

    @property
    def prompt(self) -> str:
        return f"Settle [{self.name}]."

    @property
    def last_turn(self) -> str:
        return f"{self.name}/support/{len(self.turns['support']) + 1}"

    def calls(self, agent: str = "support") -> Iterator[tuple[str, str]]:
        """Each call's slot and tool, in the order in which the answer reports them."""
        for number, tools in enumerate(self.turns[agent], 1):
            for index, tool in enumerate(tools):
                yield from self.calls(tool) if tool in self.turns else [(f"{self.name}/{agent}/{number}/{index}", tool)]

    def turn_of(self, conversation: Conversation) -> str:
        agent = "specialist" if SPECIALIST in conversation.instructions else "support"
        return f"{self.name}/{agent}/{conversation.turn}"

    def shown(self, conversation: Conversation) -> list[str]:
        """This run's receipts in a request. Those of earlier runs come from memory."""
        found = (receipt for result in conversation.results for receipt in receipts(result.text))
        return [receipt for receipt in found if receipt.startswith(f"<{self.name}/")]

    def reply(self, conversation: Conversation, ask_specialist: Callable[[str], Call]) -> Reply:
        turn, nonce = self.turn_of(conversation), uuid.uuid4().hex[:8]
        text, planned = f"(turn {turn}~{nonce})", self.turns[turn.split("/")[1]]
        if conversation.turn > len(planned):
            return Reply(text=" ".join([text, *self.shown(conversation)]))
        slots = {f"{turn}/{index}": tool for index, tool in enumerate(planned[conversation.turn - 1])}
        if self.code_mode:
            first, *rest = (f"{tool}(order=order({slot!r}))" for slot, tool in slots.items())
            code = _SNIPPET.format(nonce=nonce, first=first, rest=", ".join(f"settled({call})" for call in rest))
            return Reply(text=text, calls=[Call("run_code", {"code": code})])
        request = ask_specialist(f"Help with [{self.name}], reference {nonce}.")
        calls = [
            request if tool in self.turns else Call(tool, {"order": f"{slot}~{nonce}"}) for slot, tool in slots.items()
        ]
        return Reply(text=text, calls=calls)
