"""Asks a yes-or-no question in the Flyte UI."""

import time

import flyte
import flyte.errors

from .._errors import AgentError
from .private import keep_answer

# In characters. The backend refuses more: see `ConditionAction.prompt` in flyteidl2's run_definition.proto.
PROMPT_LIMIT = 4096


class ConditionLostError(Exception):
    """The backend refused the condition, or it failed or was aborted. Nobody can answer it."""


async def confirm(name: str, prompt: str, expires: float | None) -> bool | None:
    """Ask the question and wait. Return the answer, or `None` if nobody answers before the timestamp `expires`.

    A retry that passes the same `name` waits on the same question, so nobody is asked twice.

    Raises:
        ConditionLostError: The question cannot be answered in Flyte.
    """
    timeout = None if expires is None else max(expires - time.time(), 1)
    try:
        condition = await flyte.new_condition.aio(name, prompt=prompt, timeout=timeout)
        await keep_answer(name)
        answer = await condition.wait.aio()
    except flyte.errors.BaseRuntimeError as error:
        if isinstance(error, flyte.errors.ConditionTimedoutError) and expires is not None:
            return None
        raise ConditionLostError(str(error)) from error
    if not isinstance(answer, bool):
        raise AgentError(f"Flyte did not deliver the answer to the condition {name}. Retry the task to read it.")
    return answer
