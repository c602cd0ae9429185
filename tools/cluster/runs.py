"""The stand-in backend's runs. It follows runs/service/run_service.go in flyteorg/flyte."""

import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from cluster.actions import Actions
from cluster.data import upload_inputs
from cluster.executor import SUCCESSES, Action
from cluster.tasks import Tasks
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyte._internal.runtime import convert, io
from flyte.types import guess_interface
from flyteidl2.actions import actions_service_pb2
from flyteidl2.common import phase_pb2
from flyteidl2.workflow import run_definition_pb2
from flyteidl2.workflow import run_service_pb2 as service
from flyteidl2.workflow.run_service_connect import RunService

ROOT_ACTION = "a0"


class RunFailedError(Exception):
    """A run's root task has used up its retries, or was aborted."""


@dataclass
class Run:
    """A Flyte run."""

    name: str
    root: Action
    abort_reason: str = ""

    @property
    def phase(self) -> str:
        """QUEUED, RUNNING, SUCCEEDED, FAILED or ABORTED."""
        return str(phase_pb2.ActionPhase.Name(self.root.update.phase)).removeprefix("ACTION_PHASE_")

    async def output(self) -> Any:
        """Wait for the run to end, and return its output or raise `RunFailedError`."""
        await self.root.ended.wait()
        update = self.root.update
        if update.phase not in SUCCESSES:
            raise RunFailedError(f"{update.error.code or self.phase}: {update.error.message or self.abort_reason}")
        interface = guess_interface(self.root.spec.task.spec.task_template.interface)
        if not interface.outputs:
            return None
        outputs = await io.load_outputs(io.outputs_path(update.output_uri))
        return await convert.convert_outputs_to_native(interface, outputs)


class Runs(RunService):  # type: ignore[misc]
    """Launches, describes and aborts runs.

    Attributes:
        created: The runs by name, oldest first.
        requests: Every valid CreateRun request, including those that were refused or started nothing.
        before_create: Awaited with each such request before it takes effect. It may wait, or raise `ConnectError`.
        shows_relation: Whether a run's details say which run it recovers.
    """

    def __init__(self, store: str, actions: Actions, tasks: Tasks) -> None:
        self.created: dict[str, Run] = {}
        self.requests: list[Any] = []
        self.before_create: Callable[[Any], Awaitable[None]] | None = None
        self.shows_relation = True
        self._store = store
        self._actions = actions
        self._tasks = tasks

    async def create_run(self, request: Any, ctx: object = None) -> Any:
        self.requests.append(request)
        if self.before_create:
            await self.before_create(request)
        spec = actions_service_pb2.Action(action_id={"name": ROOT_ACTION, "run": request.run_id})
        run_id, run_spec = spec.action_id.run, request.run_spec
        if request.HasField("project_id"):
            project = request.project_id
            run_id.org, run_id.project, run_id.domain = project.organization, project.name, project.domain
            run_id.name = f"r{uuid.uuid4().hex[:19]}"
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,28}[a-z0-9])?", run_id.name):  # runs/service/utils.go
            raise ConnectError(Code.INVALID_ARGUMENT, f"The run name {run_id.name!r} is not a short DNS label.")
        task = self._tasks.find(request.task_id).spec if request.HasField("task_id") else request.task_spec
        inputs = request.offloaded_input_data
        if not inputs.uri:
            inputs = await upload_inputs(self._store, request.inputs)
        run_spec.run_start_time.GetCurrentTime()
        prefix = (run_spec.run_base_dir or self._store).rstrip("/")
        spec.run_output_base = f"{prefix}/{run_id.project}/{run_id.domain}/{run_id.name}/"
        spec.input_uri = inputs.uri
        spec.task.spec.CopyFrom(task)
        template = task.task_template
        spec.task.cache_key.value = f"{template.id.name}:{template.metadata.discovery_version}:{inputs.inputs_hash}"
        # A name that exists is no error. The run keeps its first record (runs/repository/impl/action.go), but its
        # task runs again if the actions service has forgotten it.
        self._actions.add(root := Action(spec, run_spec))
        details = self._details(self.created.setdefault(run_id.name, Run(run_id.name, root)).root)
        action = run_definition_pb2.Action(id=details.id, metadata=details.metadata, status=details.status)
        return service.CreateRunResponse(run={"action": action})

    async def get_run_details(self, request: Any, ctx: object) -> Any:
        root = self._find(request.run_id).root
        details = run_definition_pb2.RunDetails(run_spec=root.run_spec, action=self._details(root))
        if not self.shows_relation:
            details.run_spec.ClearField("relation")
            details.run_spec.ClearField("recover")
        return service.GetRunDetailsResponse(details=details)

    async def get_action_details(self, request: Any, ctx: object) -> Any:
        return service.GetActionDetailsResponse(details=self._details(self._actions.find(request.action_id)))

    async def watch_action_details(self, request: Any, ctx: object) -> AsyncIterator[Any]:
        action = self._actions.find(request.action_id)
        if not action.ended.is_set():
            yield service.WatchActionDetailsResponse(details=self._details(action))
            await action.ended.wait()
        yield service.WatchActionDetailsResponse(details=self._details(action))

    async def abort_run(self, request: Any, ctx: object = None) -> Any:
        run = self._find(request.run_id)
        run.abort_reason = request.reason or "User requested abort"
        self._actions.delete(run.root.key)
        # runs/repository/impl/action.go marks the run as aborted even if it has already ended.
        run.root.update.phase = phase_pb2.ACTION_PHASE_ABORTED
        return service.AbortRunResponse()

    def _find(self, run_id: Any) -> Run:
        if run_id.name not in self.created:
            raise ConnectError(Code.NOT_FOUND, f"The run {run_id.name} was not found.")
        return self.created[run_id.name]

    def _details(self, action: Action) -> Any:
        task, update, attempt = action.spec.task.spec, action.update, action.attempt + 1
        details = run_definition_pb2.ActionDetails(
            id=action.spec.action_id,
            metadata={
                "parent": action.spec.parent_action_name,
                "action_type": run_definition_pb2.ACTION_TYPE_TASK,
                "task": {"id": {"name": task.task_template.id.name, "version": task.task_template.id.version}},
            },
            status={"phase": update.phase, "attempts": attempt, "start_time": action.run_spec.run_start_time},
            task=task,
            attempts=[{"phase": update.phase, "attempt": attempt}],
        )
        if update.phase == phase_pb2.ACTION_PHASE_FAILED:
            details.error_info.message, details.error_info.kind = update.error.message, update.error.kind
        elif update.phase == phase_pb2.ACTION_PHASE_ABORTED:
            details.abort_info.reason = self.created[action.key[0]].abort_reason
        return details
