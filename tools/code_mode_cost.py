"""Print the model calls and request bytes of one twenty-call job, with and without code mode."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from flyteplugins.agents.core.testing import Call, Conversation, Reply, World
from flyteplugins.agents.openai import run_agent_sync

ORDERS = [str(number) for number in range(20)]
PROGRAM = "sum([float((await get_order(str(number)))['total']) for number in range(20)])"
Plan = Callable[[int], list[Call]]


def get_order(order: str) -> dict[str, float | str]:
    """Get an order, with its total."""
    return {"total": 5.0, "history": "x" * 1000}


def one_a_turn(done: int) -> list[Call]:
    return [Call("get_order", {"order": order}) for order in ORDERS[done : done + 1]]


def all_in_one_turn(done: int) -> list[Call]:
    return [Call("get_order", {"order": order}) for order in ORDERS[done:]]


def one_program(done: int) -> list[Call]:
    return [] if done else [Call("run_code", {"code": PROGRAM})]


def measure() -> list[str]:
    plans = {"One call a turn": one_a_turn, "All calls in one turn": all_in_one_turn, "Code mode": one_program}
    rows = []
    for name, plan in plans.items():
        with tempfile.TemporaryDirectory() as folder, World(None, Path(folder)) as world:  # type: ignore[arg-type]

            def script(conversation: Conversation, plan: Plan = plan) -> Reply:
                calls = plan(len(conversation.results))
                return Reply(calls=calls, text="" if calls else "They come to 100.")

            world.script, code_mode = script, plan is one_program
            run_agent_sync(
                "Sum orders 0 to 19.", model="gpt-4.1", tools=[get_order], max_turns=25, code_mode=code_mode, run_id="r"
            )
            results = [result.text for result in world.last.results]
            if (results != ["100.0"]) if code_mode else (len(results) != len(ORDERS)):
                raise SystemExit(f"{name} did not do the job: {results}")
            sent = sum(int(exchange.headers["content-length"]) for exchange in world.provider.exchanges)
            rows.append(f"| {name} | {len(world.provider.exchanges)} | {sent:,} |")
    return rows


if __name__ == "__main__":
    print(*measure(), sep="\n")
