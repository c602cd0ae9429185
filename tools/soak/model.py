"""What the scripted model answers in each turn of a job."""

import uuid
from dataclasses import dataclass
from typing import Any, Self

from flyteplugins.agents.core.testing import Call, Conversation, Driver, Reply

from .job import Job

_REQUEST = "Refund it."  # What the drivers ask of a specialist.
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


@dataclass(frozen=True)
class Sdk:
    """What the harness needs to know of an SDK that it has not imported.

    Attributes:
        delegations: The name and arguments of the call that reaches the specialist, by the job's shape.
        entries: The SDK's own entry points.
    """

    delegations: dict[str, tuple[str, Any]]
    entries: list[str]

    @classmethod
    def of(cls, driver: Driver) -> Self:
        calls = {"sub-agent": driver.ask_specialist(_REQUEST)}
        if type(driver).hand_off is not Driver.hand_off:
            calls["handoff"] = driver.hand_off()
        return cls({shape: (call.name, call.args) for shape, call in calls.items()}, list(driver.entries))

    def delegation(self, job: Job, request: str) -> Call:
        name, args = self.delegations["handoff" if job.shape == "handoff" else "sub-agent"]
        return Call(name, {key: value.replace(_REQUEST, request) for key, value in args.items()})


def reply(job: Job, sdk: Sdk, conversation: Conversation) -> Reply:
    turn, nonce = job.turn_of(conversation), uuid.uuid4().hex[:8]
    _, agent, number = turn.split("/")
    text, planned = f"(turn {turn}~{nonce})", job.turns[agent]
    if int(number) > len(planned):
        return Reply(text=" ".join([text, *filter(job.is_in_answer, job.shown(conversation))]))
    slots = {f"{turn}/{index}": tool for index, tool in enumerate(planned[int(number) - 1])}
    if job.shape == "code mode":
        first, *rest = (f"{tool}(order=order({slot!r}))" for slot, tool in slots.items())
        code = _SNIPPET.format(nonce=nonce, first=first, rest=", ".join(f"settled({call})" for call in rest))
        return Reply(text=text, calls=[Call("run_code", {"code": code})])
    request = sdk.delegation(job, f"Help with [{job.name}], reference {nonce}.")
    calls = [request if tool in job.turns else Call(tool, {"order": f"{slot}~{nonce}"}) for slot, tool in slots.items()]
    # Pydantic AI's `run_stream` takes the first text for the answer, even if calls follow it.
    return Reply(text="" if job.entry == "Agent.run_stream" else text, calls=calls)
