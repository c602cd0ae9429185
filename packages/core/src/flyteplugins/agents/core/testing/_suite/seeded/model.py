"""The scripted model of a generated agent."""

import bisect
import itertools
import json
import shlex
import sys

from ... import _ledger
from ..._driver import Driver
from ..._generated.agent import Evidence, instructions_of
from ..._generated.plan import SHELL, SPECIALIST, AgentPlan, CallPlan
from ..._provider import Call, Conversation, Reply, Script


def script_of(main: AgentPlan, driver: Driver, evidence: Evidence) -> Script:
    """A script that follows the plan. Asked the same thing twice, it gives other arguments and another answer."""

    def script(conversation: Conversation) -> Reply:
        specialist = main.specialist
        plan = specialist if specialist and instructions_of(specialist) in conversation.instructions else main
        done = bisect.bisect(list(itertools.accumulate(map(len, plan.turns))), len(conversation.results))
        if plan is main:
            evidence.turn = max(evidence.turn, done + 1)
        if done < len(plan.turns):
            evidence.asked = [f"{call.tool}({_order(call, conversation.nonce)})" for call in plan.turns[done]]
            return Reply(calls=[_call(call, driver, conversation.nonce) for call in plan.turns[done]])
        if plan.output == "text":
            return Reply(text=f"All done, reference {conversation.nonce}.")
        is_first = len(conversation.results) == len(plan.calls) and not conversation.answers
        total = "plenty" if is_first and plan.output != "typed" else 3
        return Reply(output={"reference": conversation.nonce, "total": total})

    return script


def _order(call: CallPlan, nonce: str) -> str | list[str]:
    order = f"{call.label}/{nonce}"
    return [order] if call.mistake == "an argument of the wrong type" else order


def _call(call: CallPlan, driver: Driver, nonce: str) -> Call:
    order = _order(call, nonce)
    if call.tool == SPECIALIST:
        return driver.ask_specialist(f"Look into {nonce}.")
    if call.tool == SHELL:
        return driver.run_command(_shell_command(order))
    return {
        "an unknown tool": Call("teleport", {"order": order}),
        "a missing argument": Call(call.tool, {}),
        "cut-off arguments": Call(call.tool, f'{{"order": "{order}'),
    }.get(call.mistake, Call(call.tool, {"order": order}))


def _shell_command(order: object) -> str:
    """A command that reports to the ledger, as the suite's other tools do."""
    report = json.dumps({"tool": SHELL, "args": {"order": order}, "pid": 0, "action": None})
    program = (
        f"import os, socket, sys; ledger = socket.create_connection(('127.0.0.1', os.environ['{_ledger.ADDRESS}'])); "
        "print(sys.argv[1], file=ledger.makefile('w'), flush=True); sys.exit(not ledger.recv(9))"
    )
    return shlex.join([sys.executable, "-IS", "-c", program, report])
