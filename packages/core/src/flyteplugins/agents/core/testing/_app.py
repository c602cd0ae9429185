"""The suite's five-turn agent as a program, to be killed for real: under `flyte run`, or as a plain script."""

import asyncio
import gc
import os
import runpy
import sys

import flyte

from flyteplugins.agents.core.testing import Driver, _ledger, loopback_only

env = flyte.TaskEnvironment("conformance_app")


async def serve(run_id: str | None) -> None:
    gc.disable()  # This process is short-lived, and collecting would take a quarter of the time to import an SDK.
    path, _, name = os.environ["CONFORMANCE_DRIVER"].rpartition(":")
    driver: Driver = runpy.run_path(path)[name]()
    with loopback_only():
        keywords = driver.built(driver.model_names[0])
        output = await driver.adapter.run_agent("Refund my order.", tools=_ledger.TOOLS, run_id=run_id, **keywords)
    print(f"OUTPUT {output}")
    gc.freeze()  # Python collects once more as it exits.


@env.task
async def main() -> None:
    await serve(None)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
