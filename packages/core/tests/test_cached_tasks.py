"""A task's cache keeps a tool's results, and never its errors."""

import flyte
import pytest

from flyteplugins.agents.core import ToolError


@pytest.mark.parametrize("message", ["The warehouse is down.", 'It said {"code": 7}. ' * 200], ids=["short", "long"])
async def test_error_is_not_served_to_a_later_run(in_task, call_tool, tmp_path, message):
    ran = []

    @flyte.TaskEnvironment("warehouse").task(cache="auto", retries=2)
    async def stock(item: str) -> str:
        ran.append(item)
        if len(ran) == 1:
            raise ToolError(message)
        return "12"

    async def ask():
        return await call_tool(stock, {"item": str(tmp_path)})

    failed, fresh, cached = [await in_task(ask, name=name) for name in ("first", "second", "third")]
    assert (failed.failed, failed.value) == (True, message)
    assert (fresh.value, cached.value, len(ran)) == ("12", "12", 2)
