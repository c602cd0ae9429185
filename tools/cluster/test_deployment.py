"""The manual's deployment. Its tasks run in pods, and its app is serialised and then served in this process."""

import importlib.util
import os
import shutil
import sys

import httpx
from cluster.backend import SCOPE
from cluster.conftest import ROOT
from cluster.test_jobs import PATIENCE, connected, jobs  # noqa: F401 - fixtures
from flyte.app._runtime.app_serde import translate_app_env_to_idl
from flyte.models import CodeBundle, SerializationContext

from flyteplugins.agents.core.testing import Call
from flyteplugins.agents.core.testing._suite.base import in_turns


async def test_ticket_waits_with_no_pod_and_the_scheduled_launcher_finishes_it(cluster, connected, monkeypatch):  # noqa: F811
    world, backend, store = cluster.world, cluster.backend, os.environ["FLYTE_AGENTS_STORE"]
    os.environ["AGENTS_GIT"] = "https://example.com/agents@v1"
    source = shutil.copy(ROOT / "packages/openai/examples/deploy.py", world.folder)
    spec = importlib.util.spec_from_file_location("deploy", source)
    monkeypatch.setitem(sys.modules, "deploy", example := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(example)

    code = CodeBundle(tgz="code.tar.gz", computed_version="v1")
    context = SerializationContext(version="v1", root_dir=world.folder, code_bundle=code, **SCOPE)
    app = (await translate_app_env_to_idl.aio(example.desk, context)).spec
    assert {variable.key: variable.value for variable in app.container.env}["FLYTE_AGENTS_STORE"] == store
    assert app.autoscaling.replicas.min == 1
    backend.deploy(example.support)

    world.script = in_turns([Call("refund", {"order": "42", "amount": 500})])
    await example.Worker([example.support], suspend_after=0).run_due()  # Its pods then do not wait for 30 seconds.
    async with httpx.AsyncClient(transport=httpx.ASGITransport(example.api), base_url="http://desk") as client:
        assert (await client.put("/tickets/t-42", params={"text": "Order 42 is broken."})).json()["status"] == "queued"
        (first,) = backend.runs.created.values()
        output = await first.output()
        (wait,) = (await client.get("/tickets/t-42")).json()["waits"]
        assert output.startswith(f"The job 't-42' is suspended, and waits for approval {wait['id']}.")
        assert (backend.live_workers, backend.actions("refund")) == ([], [])

        await client.post(f"/approvals/{wait['id']}", params={"approved": True, "by": "the duty manager"})
        await backend.run(example.launch_due, "tick")
        answer = await example.runs.result("t-42", timeout=PATIENCE)
        assert (await client.get("/tickets/t-42")).json() == {"status": "finished", "waits": [], "answer": answer}
        mistakes = [
            await client.get("/tickets/t-43"),
            await client.put("/tickets/t-42", params={"text": "Another order is broken."}),
            await client.post(f"/approvals/{wait['id']}", params={"approved": False, "by": "the duty manager"}),
        ]
        assert [response.status_code for response in mistakes] == [404, 409, 409]
    assert world.last.results[0].text.startswith("Refunded 500.00 for order 42")
    assert (len(world.provider.answered), len(cluster.pods("refund")), len(cluster.pods("support"))) == (2, 1, 2)
