"""Asks a yes-or-no question in the Flyte UI."""

import time

import flyte
import flyte.errors

from .._errors import AgentError
from .private import keep_answer


async def confirm(name: str, prompt: str, expires: float | None) -> bool | None:
    """Ask the question and wait. Return the answer, or `None` if nobody answers before the timestamp `expires`.

    A retry that passes the same `name` waits on the same question, so nobody is asked twice.
    """
    timeout = None if expires is None else max(expires - time.time(), 1)
    condition = await flyte.new_condition.aio(name, prompt=prompt, timeout=timeout)
    await keep_answer(name)
    try:
        answer = await condition.wait.aio()
    except flyte.errors.ConditionTimedoutError:
        return None
    if not isinstance(answer, bool):
        raise AgentError(f"Flyte did not deliver the answer to the condition {name}. Retry the task to read it.")
    return answer
