"""A task asks one question for several customers. Its retry takes them in another order, or skips some."""

import contextlib
import random
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ...._errors import AgentError
from ... import _ledger
from ..._provider import Call, Conversation, Reply
from ..._world import CrashedError, World
from .four_ways import explained

STEPS_EACH = 3  # Two turns, and one call between them.


@dataclass
class Account:
    customer: str
    client: object


SHAPES: dict[str, Callable[[str], object]] = {
    "text": str,
    "a nested dict": lambda customer: {"plan": "basic", "owner": {"name": customer}},
    "a dataclass, beside a value with no JSON form": lambda customer: Account(customer, object()),
    "a dict, beside a new request_id": lambda customer: {"customer": customer, "request_id": uuid.uuid4().hex},
}


async def check(world: World, seed: int) -> None:
    rng = random.Random(seed)
    # The SDK's own keyword, such as `deps=`, gets most of the draws.
    keyword = rng.choice([*world.driver.user_context()] * 3 + ["tool_context"])
    # In `tool_context`, every field counts by design, even one that is named `request_id`.
    shape = rng.choice([shape for shape in SHAPES if keyword != "tool_context" or "request_id" not in shape])
    first = ["north", "south", "east"][: rng.randint(2, 3)]
    crash = rng.randrange(2, STEPS_EACH * len(first))
    second = rng.sample(first, rng.randint(1, len(first)))
    begun = first[: crash // STEPS_EACH + 1]
    serving, answers = [""], dict[str, str]()

    def script(conversation: Conversation) -> Reply:
        if not conversation.results:
            return Reply(calls=[Call("lookup", {"order": serving[0]})])
        return Reply(text=f"The balance of {conversation.results[0].args['order']}, for {serving[0]}.")

    async def serve(customers: list[str]) -> None:
        for serving[0] in customers:
            value = SHAPES[shape](customer := serving[0])
            keywords = {keyword: {"account": value} if keyword == "tool_context" else value}
            try:
                answers[customer] = (await world.run("What is my balance?", tools=[_ledger.lookup], **keywords)).output
            except AgentError as error:
                answers[customer] = str(error)

    story = [f"A task serves {first}, and crashes after {crash} steps.", f"Its retry serves {second}."]
    with explained(seed, [*story, f"Only {keyword}= tells them apart. It has the customer in {shape}."]):
        world.script = script
        world.crash_at(crash)
        with contextlib.suppress(CrashedError):
            await world.in_task(lambda: world.attempt(serve(first)))
        assert world.steps == crash
        await world.in_task(lambda: serve(second))

        for place, customer in enumerate(second):
            # A new customer could be a recorded one whose value has changed. The run may stop, and ask which it is.
            could_be_another = customer not in begun and set(begun) - set(second[:place])
            if not (could_be_another and "run_id=" in answers[customer]):
                assert answers[customer] == f"The balance of {customer}, for {customer}."
        executions = Counter(execution.args["order"] for execution in world.executions)
        replies = Counter(repr(exchange.reply) for exchange in world.provider.answered)
        assert max([*executions.values(), *replies.values()]) == 1, "A finished step was repeated."
