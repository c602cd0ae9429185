"""A stand-in for a Flyte backend, for tests: its services on loopback, and Flyte's real worker as processes."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import protovalidate
import uvicorn
from cluster.actions import Actions
from cluster.data import Clusters, DataProxy
from cluster.executor import Action
from cluster.pods import Pods
from cluster.runs import Runs
from cluster.tasks import Tasks
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyte._internal.runtime import convert
from flyte._internal.runtime.task_serde import translate_task_to_wire
from flyte.models import SerializationContext
from flyteidl2.actions.actions_service_connect import ActionsServiceASGIApplication
from flyteidl2.cluster.service_connect import ClusterServiceASGIApplication
from flyteidl2.common import phase_pb2
from flyteidl2.core import literals_pb2
from flyteidl2.dataproxy.dataproxy_service_connect import DataProxyServiceASGIApplication
from flyteidl2.task import task_definition_pb2
from flyteidl2.task.task_service_connect import TaskServiceASGIApplication
from flyteidl2.workflow import run_service_pb2
from flyteidl2.workflow.run_service_connect import RunServiceASGIApplication
from starlette.routing import Route, Router

SCOPE: dict[str, Any] = {"org": "acme", "project": "shop", "domain": "test"}


class _Validator:
    """Checks each request against its proto's rules, as upstream does in actions/service/actions_service.go."""

    def __init__(self, refused: list[str]) -> None:
        self._refused = refused

    async def intercept_unary(self, call_next: Callable[..., Awaitable[Any]], request: Any, ctx: object) -> Any:
        self._check(request)
        return await call_next(request, ctx)

    def intercept_server_stream(self, call_next: Callable[..., Any], request: Any, ctx: object) -> Any:
        self._check(request)
        return call_next(request, ctx)

    def _check(self, request: Any) -> None:
        try:
            protovalidate.validate(request)
        except protovalidate.ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(part.field_name for part in found.field.elements) if found.field else ''}: {found.message}"
                for found in (violation.proto for violation in error.violations)
            )
            self._refused.append(f"{type(request).__name__}: {problems}")
            raise ConnectError(Code.INVALID_ARGUMENT, problems) from error


class Backend:
    """Pods get the Python files of `folder` and the variables of `environment`, and keep their data under `store`.

    Attributes:
        endpoint: The host and port of all the services.
        runs: The runs that were created, the requests for them, and a hook to hold or refuse a request.
        executor: The limits on retries and on how many runs have a pod at once.
        pods: Every pod so far. `pods.start(name, arguments, backend.pod_variables)` starts one, such as an app's.
        pod_variables: What a task's pod and an app's pod both have (app/internal/k8s/app_client.go).
        client_environment: The whole environment of a client outside the cluster, for `flyte.init_from_config()`.
        invalid_requests: Why each request that broke its proto's rules was refused.
    """

    def __init__(self, store: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.store = store
        self._folder = folder
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.endpoint = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.pod_variables = {
            "FLYTE_INTERNAL_EXECUTION_PROJECT": SCOPE["project"],
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": SCOPE["domain"],
            "_U_EP_OVERRIDE": self.endpoint,
            "_U_INSECURE": "1",
            "_U_ORG_NAME": SCOPE["org"],
        }
        config = folder / "flyte-config.yaml"
        config.write_text(json.dumps({"admin": {"endpoint": self.endpoint, "insecure": True}, "task": SCOPE}))
        self.client_environment = {**environment, "FLYTECTL_CONFIG": str(config)}
        self.invalid_requests: list[str] = []
        self.pods = Pods(folder, environment)
        self.service = Actions(self.pods, self.pod_variables)
        self.executor = self.service.executor
        self.tasks = Tasks()
        self.runs = Runs(store, self.service, self.tasks)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator["Backend"]:
        proxy, checks = DataProxy(self.store, self.endpoint, self.service), [_Validator(self.invalid_requests)]
        services = [
            ActionsServiceASGIApplication(self.service, interceptors=checks),
            ClusterServiceASGIApplication(Clusters(self.endpoint), interceptors=checks),
            DataProxyServiceASGIApplication(proxy, interceptors=checks),
            RunServiceASGIApplication(self.runs, interceptors=checks),
            TaskServiceASGIApplication(self.tasks, interceptors=checks),
        ]
        routes = [Route(f"{service.path}/{{method}}", service) for service in services]
        router = Router([*routes, Route("/uploads/{token}", proxy.receive_upload, methods=["PUT"])])
        config = uvicorn.Config(router, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        with self._listener:
            running = asyncio.create_task(server.serve([self._listener]))
            try:
                yield self
            finally:
                self.executor.max_roots = 0
                self.service.close()
                await self.pods.stop()
                server.should_exit = True
                await running

    def actions(self, name: str) -> list[Action]:
        """The actions whose names start so, oldest first. Forgotten ones are included."""
        return [action for action in list(self.service.history) if action.name.startswith(name)]

    @property
    def live_workers(self) -> list[asyncio.subprocess.Process]:
        """The processes of tasks that have not exited."""
        return [worker for action in self.actions("") for worker in action.workers if worker.returncode is None]

    def deployed(self, task: Any, version: str = "v1") -> Any:
        """The spec that deploying a task would store."""
        return translate_task_to_wire(task, SerializationContext(version=version, root_dir=self._folder, **SCOPE))

    def deploy(self, task: Any, version: str = "v1") -> None:
        task_id = task_definition_pb2.TaskIdentifier(name=task.name, version=version, **SCOPE)
        self.tasks.add(task_id, self.deployed(task, version))

    async def run(self, task: Any, name: str, **inputs: Any) -> Any:
        """Run a task as the root of a Flyte run, and return its output or raise `RunFailedError`."""
        literals = await convert.convert_from_native_to_inputs(task.native_interface, **inputs)
        request = run_service_pb2.CreateRunRequest(
            run_id={"name": name, **SCOPE}, task_spec=self.deployed(task), inputs=literals.proto_inputs
        )
        await self.runs.create_run(request)
        return await self.runs.created[name].output()

    async def abort(self, name: str, reason: str = "") -> None:
        """Abort a run, as a user can in Flyte's console."""
        await self.runs.abort_run(run_service_pb2.AbortRunRequest(run_id={"name": name, **SCOPE}, reason=reason))

    def answer(self, condition: Action, value: bool) -> None:
        literal = literals_pb2.Literal(scalar=literals_pb2.Scalar(primitive=literals_pb2.Primitive(boolean=value)))
        self.service.publish(condition, phase_pb2.ACTION_PHASE_SUCCEEDED, value=literal)
