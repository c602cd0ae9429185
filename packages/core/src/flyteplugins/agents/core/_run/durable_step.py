"""Any awaitable as a recorded step."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._codec import NotJsonError, digest, to_json
from .._codec import dumps as json_text
from .._errors import UnstorableResultError
from .._flyte.trace import traced
from .._journal.protocol import Entry
from .identity import identify
from .options import RunOptions
from .recorder import recording
from .replay import refuse_live

_PATH = "value"


def _unchanged(value: Any) -> Any:
    return value


async def durable_step(
    request_key: str,
    run: Callable[[], Awaitable[Any]],
    name: str = "durable_step",
    dumps: Callable[[Any], str] = _unchanged,
    loads: Callable[[str], Any] = _unchanged,
) -> Any:
    """Await `run()` once, however often the task or tool around it is retried.

    The step is found by `name`, `request_key` and how many such steps came before it. Its result is stored as
    `dumps(result)` and comes back as `loads(stored)`, the first time too; by default, as its JSON shape. An exception
    is not recorded. Outside a task and a recorded run, nothing is stored.
    """
    key = digest(["step", request_key], 20)
    with identify(name, key, {}, RunOptions()) as identity:
        if not identity.stored:
            refuse_live(identity.run_id, f"the step `{name}`")
            return loads(dumps(await run()))
        async with recording(identity) as recorder:

            async def record() -> Entry:
                result = dumps(await run())
                try:
                    value = to_json(result)
                except NotJsonError as error:
                    raise UnstorableResultError(
                        f"The step `{name}` returned a `{error}`, which cannot be stored. Pass dumps= and loads=."
                    ) from error
                return await recorder.write(Entry(kind="value", path=_PATH, value=value), finished=True)

            entry = recorder.history.step(_PATH).result
            if entry is None:
                refuse_live(identity.run_id, f"the step `{name}`")
                await recorder.begin({"sdk": "step", "agent": name, "input": key})
                entry = await traced(name, f"{request_key[:256]} ({identity.run_id})", record, _show)
        return loads(entry.value)


def _show(entry: Entry) -> str:
    return entry.value if isinstance(entry.value, str) else json_text(entry.value)
