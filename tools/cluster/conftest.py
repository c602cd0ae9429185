import asyncio
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from cluster.backend import Backend
from cluster.pods import Pod

from flyteplugins.agents.core.testing import Hangup, World

ROOT = Path(__file__).parents[2]
DRIVERS = {"openai": "Responses", "claude": "Claude", "pydanticai": "Responses", "adk": "GeminiApi"}


class Cluster:
    def __init__(self, world, backend, shop):
        self.world, self.backend, self.shop = world, backend, shop
        self.configure()

    @property
    def shared_store(self):
        root = "s3://agents" if "://" in self.backend.store else f"{self.backend.store}/shop/test"
        return f"{root}/flyte-agents/acme/shop/test"

    def configure(self, **keywords):
        """Set the keywords of `run_agent` for the attempts that start from now on."""
        (self.world.folder / "keywords.json").write_text(json.dumps(keywords))

    def run(self, *tools, name="run", prompt="Refund my order."):
        return asyncio.ensure_future(self.backend.run(self.shop.support, name, prompt=prompt, tools=list(tools)))

    def workers(self, task):
        return [worker for action in self.backend.actions(task) for worker in action.workers]

    def pods(self, task):
        return [pod for action in self.backend.actions(task) for pod in action.pods]

    def kill(self, task="support", how=Pod.kill):
        how(self.pods(task)[-1])

    def kill_at(self, step, task="support", then=lambda: None, how=Pod.kill):
        """Kill a task's worker, once, as a step begins."""

        def before(_):
            if self.world.steps == step:
                self.world.before_step = lambda _: None
                then()
                self.kill(task, how)
                raise Hangup

        self.world.before_step = before

    def kill_after(self, tool, how=Pod.kill):
        """Kill a tool's task, once, when it has acted but not yet returned."""

        def before(what):
            if what == tool:
                self.world.before_step = lambda _: None
                self.kill(tool, how)

        self.world.before_step = before

    async def client(self, *arguments):
        """Run Flyte's command line against the backend, from outside the cluster."""
        status, output = await self.world.process("flyte", *arguments, **self.backend.client_environment)
        assert status == 0, output
        return output

    async def until(self, condition):
        await asyncio.to_thread(self.world.wait_until, condition)


@pytest.fixture
def sdk():
    return "openai"


@pytest.fixture
async def cluster(tmp_path, s3, object_store, sdk):
    with World(None, tmp_path / "world") as world:
        # The world has made this environment from nothing.
        os.environ.update(
            s3 or {}, CONFORMANCE_DRIVER=f"{ROOT}/packages/{sdk}/tests/test_conformance.py:{DRIVERS[sdk]}"
        )
        os.environ["SHOP_FOLDER"] = str(world.folder)
        spec = importlib.util.spec_from_file_location(
            "shop", shutil.copy(Path(__file__).with_name("shop.py"), world.folder)
        )
        shop = sys.modules["shop"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(shop)
        async with Backend(object_store, world.folder, dict(os.environ)).serving() as backend:
            yield Cluster(world, backend, shop)
            for pod in backend.pods.started:  # pytest shows this only for a test that failed.
                status = "is running" if pod.process.returncode is None else f"exited with {pod.process.returncode}"
                last_lines = pod.log.read_text(errors="replace").splitlines()[-20:]
                print(f"--- Pod {pod.log.parent.name} {status}", *last_lines, sep="\n")
        assert not world.journal.exists()
