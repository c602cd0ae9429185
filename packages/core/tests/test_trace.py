import inspect
from unittest import mock

import flyte

from flyteplugins.agents.core._flyte.trace import traced


async def test_traced_function_never_changes(in_task):
    """Flyte hashes this source into a trace's identity, so an edit orphans the traces of every run in flight."""

    async def work():
        return "done"

    with mock.patch.object(flyte, "trace", wraps=flyte.trace) as trace:
        await in_task(lambda: traced("model_turn", "key", work, str))
    (function,) = trace.call_args.args
    assert inspect.getsource(function) == "    async def step(key: str) -> str:\n        return await body()\n"
