"""Tells apart the tasks that a job or a tool calls directly, in a way that outlasts a change to their code.

Flyte names an action after its task's source. If the agents in it took their ids from that name, they would repeat all
their work once somebody had mended the task. So alike calls of one task are numbered in the store.
"""

import itertools
import sys

from .._codec import digest
from .._flyte.context import TaskAttempt
from .._flyte.private import digest_of_inputs
from .._journal import task_records
from .._journal.choice import Stores
from .._journal.protocol import Records


async def lasting_key(run_id: str, caller: tuple[str, ...], task: TaskAttempt) -> tuple[str, ...]:
    """The key of this task's namespace. `caller` is the key of the code that has called it, in the run `run_id`."""
    path = task.context.input_path
    if not (path and path in sys.argv and "--resolver" in sys.argv):  # This process was not started for the task.
        return *caller, task.action_name
    call = digest([caller, sys.argv[sys.argv.index("--resolver") :], await digest_of_inputs(path)], 32)
    store = Stores().shared
    async with store.connected():
        return *caller, call, str(await _number(store.records, task_records.folder_of(run_id), f"call-{call}", task))


async def _number(records: Records, folder: str, call: str, task: TaskAttempt) -> int:
    """The number that this action had before, or else one from another deployment, or else a new one.

    A number's record names the action that had it first. In each Flyte run, only one action gets it.
    """
    own = {"action": task.action_name, "version": task.context.version}
    firsts = await records.read(folder, await records.names(folder, after=f"{call}-", before=f"{call}-a"))
    earlier = [int(name.removeprefix(f"{call}-")) for name, one in firsts.items() if one["action"] == task.action_name]
    numbers = itertools.chain(earlier, itertools.count())
    while True:
        name = f"{call}-{(number := next(numbers))}"
        first = firsts.get(name) or await records.create(folder, name, own)
        if first["action"] == own["action"] or first["version"] != own["version"]:
            taken = f"taken-{digest([name, task.original_run_name], 32)}"
            if (await records.create(folder, taken, own))["action"] == own["action"]:
                return number
