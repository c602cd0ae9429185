"""Look up a value that `Run.once` has recorded."""

from typing import NoReturn

from flyteplugins.agents.core.adapter import Json, Run


async def read_note(run: Run, name: str) -> Json:
    """Return the value recorded under `name`. If there is none, raise `LookupError` and record nothing."""

    async def missing() -> NoReturn:
        raise LookupError

    return await run.once(name, missing)
