"""A yes-or-no question in the Flyte UI."""

import time

import flyte
import flyte.errors

from .._errors import AgentError
from .private import keep_answer


async def confirm(name: str, prompt: str, expires: float | None) -> bool | None:
    """The answer, or `None` if the time ran out. A retry that gives the same `name` finds the same question."""
    timeout = None if expires is None else max(expires - time.time(), 1)
    condition = await flyte.new_condition.aio(name, prompt=prompt, timeout=timeout)
    await keep_answer(name)
    try:
        answer = await condition.wait.aio()
    except flyte.errors.ConditionTimedoutError:
        return None
    if not isinstance(answer, bool):
        raise AgentError(f"Flyte did not pass on the answer to the condition {name}. A retry of the task reads it.")
    return answer
